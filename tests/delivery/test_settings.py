import pytest

from gateway.config.load import load_settings
from gateway.errors import ConfigError
from gateway.lifecycle.fetching.catalog import check_fetching
from tests.delivery.support import unsigned
from tests.lifecycle import support

S3 = 'url = "s3://b/k"\nendpoint = "http://127.0.0.1:1"\naccess_key_id = "a"\n'


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ('url = "ftp://127.0.0.1/hush"', "updates.url: not such an address"),
        ('url = "https://:1/?hush"', "not such an address"),
        ('url = "https://u:hush@127.0.0.1/m"', "holds credentials"),
        ('url = "mqtt://u:hush@127.0.0.1/m"', "holds credentials"),
        ('poll = "1m"', "`poll` is set without `url` or `source`"),
        ('url = "https://127.0.0.1/m"\nregion = "x"', "`region` does not go with an https:// address"),
        ('url = "https://127.0.0.1/m"\nsource = "x"', "`source` does not go with"),
        ('url = "http://127.0.0.1/m"\nca = "ca.pem"', "the address is not TLS"),
        ('url = "https://127.0.0.1/m"\ntoken_file = "gone"', "models.m.updates.token_file: cannot read"),
        ('url = "mqtts://127.0.0.1/m"\nca = "gone"', "models.m.updates.ca: cannot read"),
        ('url = "s3://bucket"', "does not name an object"),
        (S3, "go together"),
        (S3 + 'secret_access_key_file = "gone"', "updates.secret_access_key_file: cannot read"),
        ('url = "s3://b/k"\nendpoint = "127.0.0.1:1"', "`endpoint` is not a server's address"),
        ('url = "mqtt://127.0.0.1"', "it needs one topic"),
        ('url = "mqtt://127.0.0.1/a/#"', "it needs one topic"),
        ('url = "mqtt://127.0.0.1/a"\ntopic = "b"', "both `url` and `topic`"),
        ('url = "mqtt://127.0.0.1/a"\nstatus_topic = "a"', "a topic of its own"),
        ('source = "plant"\ntopic = "a"', "updates.source: there is no source `plant`"),
    ],
)
def test_a_slip_is_named_without_its_secret(tmp_path, keys, complaint):
    (tmp_path / "gateway.toml").write_text(support.site(keys))
    with pytest.raises(ConfigError) as raised:
        check_fetching("m", load_settings(tmp_path / "gateway.toml"))
    assert complaint in str(raised.value) and "hush" not in str(raised.value)


def test_check_reads_the_files(site):
    gateway = site(support.site('url = "https://127.0.0.1:1/m"\ntoken_file = "gone"'))
    (gateway.folder / "m.bundle").write_bytes(unsigned(1))
    done = gateway.cli("check")
    assert (done.returncode, "models.m.updates.token_file: cannot read" in done.stderr) == (2, True)
