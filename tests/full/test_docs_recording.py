"""The examples of the recording guide that need Stable-Baselines3, PyTorch or JAX."""

import pytest

from tests import test_docs_recording as guide

folder_daemon, run = guide.folder_daemon, guide.run


@pytest.mark.filterwarnings("error::rolloutd.errors.RecordingWarning")
@pytest.mark.parametrize("example", list(guide.examples(heavy=True)))
def test_an_example_prints_what_the_page_shows(run, example):
    assert run(example.code) == example.output
