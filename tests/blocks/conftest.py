from tests.solving.conftest import disable_check_search  # noqa: F401
