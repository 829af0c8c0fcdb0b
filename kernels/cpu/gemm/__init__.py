"""The matrix product: register tiles, and the packing of their right-hand operand."""
