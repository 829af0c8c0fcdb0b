"""How a call reaches a kernel: it is described, its plan is looked up or made, and the plan runs."""
