import os

import pytest

from tests.kubernetes.testbed import Namespace


@pytest.fixture
def namespace():
    if "TESTBED_PLAIN_IMAGE" not in os.environ:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("run this under `testbeds/kubernetes.sh exec`")
    namespace = Namespace()
    yield namespace
    namespace.remove()
