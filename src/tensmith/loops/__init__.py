"""A small typed loop IR with explicit vectors and masks, its tracing builder, printer and vector maths."""
