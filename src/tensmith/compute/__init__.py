"""Index expressions: what each element of a tensor is, and how to evaluate or compile that."""
