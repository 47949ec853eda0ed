import pytest

pytest.register_assert_rewrite(
    "tests.engine.accelerator.switches", "tests.tools.guest.tunnel", "tests.support.traffic"
)
