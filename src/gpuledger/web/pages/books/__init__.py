"""The pages about the books: why a bill changed, how it adds up by department, and whether it reconciles."""
