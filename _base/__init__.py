"""What the other packages share. It imports none of them, and none of it is public."""
