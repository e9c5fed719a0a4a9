import pytest

from context_proxy.errors import UsageError
from context_proxy.store.postgres import read_url
from tests.support.clients import user


@pytest.mark.parametrize(
    "options",
    [
        "sslmode=prefer&channel_binding=require&connect_timeout=10",
        "pgbouncer=true&connection_limit=2&schema=public",
        "ssl=false&keepalives=1&application_name=my%20proxy&options=-c%20lock_timeout%3D5s",
    ],
)
def test_a_url_works_as_a_hosting_service_or_another_framework_wrote_it(start, postgres, options):
    url = postgres.replace("postgresql://", "postgresql+psycopg://") + ("&" if "?" in postgres else "?") + options
    rig = start({"store": url})
    rig.client().send([user("Hi.")])
    assert rig.export()[0] == user("Hi.")


def test_the_timeout_and_the_pools_size_are_taken():
    assert read_url("postgres://u@h/d?connect_timeout=9&connection_limit=2") == ("postgresql://u@h/d", 2, 9)
    with pytest.raises(UsageError, match="connect_timeout"):
        read_url("postgres://u@h/d?connect_timeout=soon")
