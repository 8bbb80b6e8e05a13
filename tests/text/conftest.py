import pytest

from minillm.text import Tokenizer
from tests.text import samples


@pytest.fixture(scope="session", params=samples.BUILDERS)
def tokenizer(request, tmp_path_factory):
    """One tiny tokenizer of each kind, all with the ChatML template."""
    folder = tmp_path_factory.mktemp(request.param)
    samples.BUILDERS[request.param](folder)
    return Tokenizer.from_folder(folder)


@pytest.fixture
def with_template(tmp_path):
    def build(template, **config):
        samples.byte_level(tmp_path)
        samples.write_config(tmp_path, chat_template=template, **config)
        return Tokenizer.from_folder(tmp_path)

    return build
