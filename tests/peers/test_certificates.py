import pytest
from cryptography import x509
from msgspec.structs import replace

from gateway.errors import GatewayError
from gateway.peers.certificates import make_member, matches


@pytest.mark.parametrize("host", ["10.0.0.7", "fd00::7", "till-7.shop.example"])
def test_a_member_matches_its_own_key_login_and_host_only(host):
    member, key = make_member("a", host, 7422, 3)
    other, other_key = make_member("b", host, 7422, 4)
    assert (member.name, member.host, member.port, member.seniority) == ("a", host, 7422, 3)
    assert matches(member, key)
    assert not matches(member, other_key)
    assert not matches(member, "no key")
    assert not matches(replace(member, id=other.id), key)
    assert not matches(replace(member, host="10.0.0.8"), key)
    assert not matches(replace(member, certificate="no certificate"), key)
    assert not matches(replace(member, certificate=member.certificate + other.certificate), key)


def test_a_certificate_suits_any_clock_and_cannot_sign_for_another():
    certificate = x509.load_pem_x509_certificate(make_member("a", "10.0.0.7", 7422, 0)[0].certificate.encode())
    assert certificate.not_valid_before_utc.year < 1970
    assert certificate.not_valid_after_utc.year == 9999
    assert not certificate.extensions.get_extension_for_class(x509.BasicConstraints).value.ca


@pytest.mark.parametrize("host", ["", "m0000002a", "a b", "*.example", "küche", "fe80::1%eth0", 'a"b', "a\n"])
def test_a_host_that_is_no_plain_address_is_refused(host):
    with pytest.raises(GatewayError, match="cannot be a gateway's address"):
        make_member("a", host, 7422, 0)
