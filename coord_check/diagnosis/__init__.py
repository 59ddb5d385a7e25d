"""From recorded results to a verdict. Nothing here imports torch or knows how a model was built."""
