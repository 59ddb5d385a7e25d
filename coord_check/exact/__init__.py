"""The exact check: a wide model made of copies of a narrow one must train exactly like it."""
