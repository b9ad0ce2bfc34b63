"""Kinds of key, certificates and revocation: a real sshd is let in or refused exactly where `ssh` does so."""

import getpass
import subprocess

import pytest

from tests.support.sshd import Sshd, make_key


def agree(box, sshd, name, connects):
    """Checks that both clients come to the expected outcome, and returns servedeck's errors."""
    ssh = subprocess.run(["ssh", "-F", sshd.ssh_config, "-oBatchMode=yes", "-oUpdateHostKeys=no", name, "true"])
    assert (ssh.returncode == 0) == connects
    errors = box.run("status", name, sshd.option, status=0 if connects else 3).stderr
    assert sshd.logins() == 2 * connects
    return errors


def sign(box, key, principal, *options):
    """Writes KEY-cert.pub, and returns the authority's public key."""
    authority = make_key(box.root / "authority")
    command = ["ssh-keygen", "-q", "-s", box.root / "authority", "-I", "test", "-n", principal, *options, f"{key}.pub"]
    subprocess.run(command, check=True)
    return authority


def certified_host(box, principal="box1", *options):
    key = box.root / "certified"
    public = make_key(key)
    authority = sign(box, key, principal, "-h", *options)
    sshd = Sshd(box, "box1", settings=f"HostKey {key}\nHostCertificate {key}-cert.pub", known=False)
    box.write("known_hosts", f"@cert-authority box* {authority}")
    return sshd, public, authority


@pytest.mark.parametrize("kind", ["rsa", "ecdsa"])
def test_a_host_known_by_only_one_of_its_keys_and_a_user_key_of_that_kind(box, kind):
    known = make_key(box.root / "second", kind=kind)
    make_key(box.root / "id", kind=kind)
    sshd = Sshd(box, "box1", settings=f"HostKey {box.root / 'second'}", known=False)
    box.write("known_hosts", f"box1 {known}")
    agree(box, sshd, "box1", True)


def test_hashed_names(box):
    sshd = Sshd(box, "box1")
    subprocess.run(["ssh-keygen", "-q", "-H", "-f", box.root / "known_hosts"], check=True, capture_output=True)
    agree(box, sshd, "box1", True)


def test_a_host_replaced_by_one_without_the_known_kind_of_key(box):
    sshd = Sshd(box, "box1", known=False)
    box.write("known_hosts", f"box1 {make_key(box.root / 'earlier', kind='ecdsa')}")
    assert "CHANGED" in agree(box, sshd, "box1", False)


def test_a_revoked_host_key(box):
    sshd = Sshd(box, "box1")
    box.write("known_hosts", f"box1 {sshd.host_key}@revoked * {sshd.host_key}")
    assert "revoked" in agree(box, sshd, "box1", False)


def test_a_host_certificate(box):
    agree(box, certified_host(box)[0], "box1", True)


@pytest.mark.parametrize("signed_for", [["other"], ["box1", "-V", "-2w:-1w"]], ids=["another host", "expired"])
def test_a_host_certificate_that_does_not_hold(box, signed_for):
    assert "its certificate was refused" in agree(box, certified_host(box, *signed_for)[0], "box1", False)


def test_an_expired_certificate_of_a_host_whose_key_is_known(box):
    sshd, key, authority = certified_host(box, "box1", "-V", "-2w:-1w")
    box.write("known_hosts", f"@cert-authority * {authority}box1 {key}")
    agree(box, sshd, "box1", True)


def test_a_certificate_of_an_unknown_authority_does_not_cover_a_changed_key(box):
    sshd = certified_host(box)[0]
    box.write("known_hosts", f"@cert-authority * {make_key(box.root / 'ours')}box1 {make_key(box.root / 'earlier')}")
    sshd.alias("lax", StrictHostKeyChecking="accept-new")
    assert "CHANGED" in agree(box, sshd, "lax", False)


@pytest.mark.parametrize("revoked", ["key", "authority"])
def test_a_host_certificate_with_a_revoked_part(box, revoked):
    sshd, key, authority = certified_host(box)
    box.write("known_hosts", f"@cert-authority * {authority}@revoked * {key if revoked == 'key' else authority}")
    sshd.alias("lax", StrictHostKeyChecking="accept-new")
    assert "revoked" in agree(box, sshd, "lax", False)


def test_a_host_without_a_certificate_where_an_authority_is_trusted_is_just_unknown(box):
    sshd = Sshd(box, "box1", known=False)
    box.write("known_hosts", f"@cert-authority * {make_key(box.root / 'authority')}")
    assert "is not known (ED25519 SHA256:" in agree(box, sshd, "box1", False)


def test_a_new_host_with_the_certificate_of_an_unknown_authority_is_accepted_by_its_key(box):
    sshd = certified_host(box)[0]
    sshd.alias("lax", StrictHostKeyChecking="accept-new", UserKnownHostsFile=box.root / "new_hosts")
    box.run("status", "lax", sshd.option)
    sshd.alias("strict", StrictHostKeyChecking="yes", UserKnownHostsFile=box.root / "new_hosts")
    assert subprocess.run(["ssh", "-F", sshd.ssh_config, "-oBatchMode=yes", "strict", "true"]).returncode == 0


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
@pytest.mark.parametrize("named", [False, True], ids=["beside the key", "CertificateFile"])
def test_a_user_certificate(box, kind, named):
    make_key(box.root / "id", kind=kind)
    sign(box, box.root / "id", getpass.getuser())
    sshd = Sshd(box, "box1", settings=f"TrustedUserCAKeys {box.root / 'authority.pub'}")
    sshd.authorized.write_text("")
    moved = (box.root / "id-cert.pub").rename(box.root / "issued") if named else ""
    sshd.alias("certified", CertificateFile=moved)
    agree(box, sshd, "certified", True)
