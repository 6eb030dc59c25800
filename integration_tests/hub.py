"""Pretrained models for the tests.

The hub's client can wait for ever on a stalled connection. So the tests run offline (see conftest.py), and only a
process with a timeout downloads.
"""

import functools

import pytest
import transformers

from tests.support import python

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TRIES = 2
_DOWNLOAD = """
import sys, huggingface_hub
files = ["*.json", "*.txt", "*.model", "model*.safetensors"]
huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=files, ignore_patterns="*/*")
"""


def download(name):
    """Puts a model, with its tokenizer, into the hub's cache, or skips the test."""
    if failure := _try_to_download(name):
        pytest.skip(f"{name} cannot be downloaded here: {failure}")


def load(auto_class, name, **settings):
    download(name)
    return getattr(transformers, auto_class).from_pretrained(name, **settings).train()


@functools.cache
def _try_to_download(name):
    """Returns why it failed, or None."""
    for _ in range(_TRIES):
        try:
            result = python("-c", _DOWNLOAD, name, env={"TRANSFORMERS_OFFLINE": None})
        except AssertionError:
            failure = "the hub does not answer in time"
        else:
            if result.returncode == 0:
                return None
            failure = " ".join(result.stderr.split())[-300:]
    return failure
