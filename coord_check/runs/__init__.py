"""The short runs of a check: what each is for, and the driver that trains them."""
