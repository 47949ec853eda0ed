import pytest

pytest.register_assert_rewrite("tests.tools.guest.tunnel", "tests.support.traffic")
