from tests.support.settings import bare_machine, site_file  # noqa: F401
