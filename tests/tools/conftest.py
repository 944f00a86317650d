import own_recipe
import pytest


@pytest.fixture(autouse=True)
def recipe_file(scratch):
    own_recipe.write()
