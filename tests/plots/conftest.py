import pytest
from matplotlib.text import Text


@pytest.fixture
def drawn():
    """The collections of a panel that have a role: lines, bands, points, diverged or zero."""
    return lambda axes: {artist.get_gid(): artist for artist in axes.collections}


@pytest.fixture
def texts():
    return lambda artist: [text.get_text() for text in artist.findobj(Text) if text.get_text()]
