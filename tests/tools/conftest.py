import own_recipe
import pytest


@pytest.fixture(autouse=True)
def line(scratch):
    own_recipe.write()
