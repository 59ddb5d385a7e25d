"""From a frame to curves and their power laws. The judge, the plots and the sweeps share them."""
