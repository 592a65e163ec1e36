import pytest

from tiny_model import write_model


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The path of a model of the default shape. Tests that share it share its compiled kernels too."""
    return write_model(tmp_path_factory.mktemp("tiny") / "llama.gguf")
