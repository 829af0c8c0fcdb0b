"""How a call reaches a kernel: it is described, its plan is found or made, and the plan runs."""
