import json
import subprocess

from hil.harness import free_port, wait_until
from hil.programs import find
from tests.delivery.support import gateway_push, goes_live, reload, says, unsigned
from tests.lifecycle.support import act, launched, state


def retained(broker, topic, *login):
    command = [find("mosquitto_sub"), "-h", "127.0.0.1", "-p", str(broker.port), "-t", topic, "-C", "1", "-W", "1"]
    return subprocess.run([*command, "-N", *login], capture_output=True, check=False).stdout


def reports(broker, topic, *login, **expected):
    def is_there():
        found = json.loads(retained(broker, topic, *login) or "{}")
        return all(str(words) in str(found.get(key, "")) for key, words in expected.items()) and found

    return wait_until(is_there, f"a status with {expected}", 90)


def test_following_over_tls_with_a_login(site, owner, mosquitto, certificates, tmp_path):
    (tmp_path / "users").write_text("box:hush\n")
    subprocess.run([find("mosquitto_passwd"), "-U", tmp_path / "users"], check=True)
    port = free_port()
    broker = mosquitto(
        f"password_file {tmp_path}/users\nlistener {port} 127.0.0.1\n"
        f"certfile {certificates}/server.pem\nkeyfile {certificates}/server.key"
    )
    url, ca = f"mqtts://127.0.0.1:{port}/models/m", certificates / "ca.pem"

    def publish(content, password="hush"):
        return gateway_push(tmp_path, content, "--to", url, "--ca", ca, "--username", "box", MQTT_PASSWORD=password)

    assert "failed: the broker refused us" in publish(owner.bundle(2), "wrong").stdout
    assert publish(owner.bundle(2)).stdout == f"{url}: published\n"
    keys = f'url = "{url}"\nca = "{ca}"\nusername = "box"\npassword = "hush"'
    gateway = launched(site(owner.site(keys, top='[limits]\nmodel_size = "100kB"')))
    goes_live(gateway, 2)
    told = reports(broker, "models/m/status/+", live=2, refusal=None, model="m")
    assert retained(broker, f"models/m/status/{told['gateway']}")

    publish(unsigned(3))
    reports(broker, "models/m/status/+", live=2, refusal="it is not signed")

    def send(content):
        command = [find("mosquitto_pub"), "-h", "127.0.0.1", "-p", str(broker.port), "-t", "models/m", "-q", "1"]
        subprocess.run([*command, "-r", "-s"], input=content, check=True)

    send(bytes(5_000_000))
    reports(broker, "models/m/status/+", refusal="over limits.model_size")

    # Those that come during a check are overtaken.
    for version in range(3, 9):
        send(owner.bundle(version))
    goes_live(gateway, 8)
    assert state(gateway)["refusals"] == 2
    act(gateway, "rollback")
    previous = state(gateway)["live"]
    reports(broker, "models/m/status/+", live=previous, refusal=None)

    # A broker that has forgotten everything gets the status again, and the same bundle changes nothing.
    broker.kill()
    says(gateway, "trying again")
    broker.start()
    send(owner.bundle(8))
    reports(broker, "models/m/status/+", live=previous, refusal=None)
    send(owner.bundle(9))
    goes_live(gateway, 9)
    assert state(gateway)["refusals"] == 2
    assert "hush" not in gateway.log


def test_following_through_a_source(site, owner, mosquitto, tmp_path):
    broker = mosquitto()
    url = f"mqtt://127.0.0.1:{broker.port}"
    source = f'[sources.plant]\nkind = "mqtt"\nurl = "{url}"\nversion = "3.1.1"\nclient_id = "box"'
    gateway = launched(site(owner.site('source = "plant"\ntopic = "a"\nstatus_topic = "told"', top=source)))
    says(gateway, "a on source plant: following")

    (obstacle := gateway.data_dir / "models/m/.state.json.new").mkdir()
    gateway_push(tmp_path, owner.bundle(2), "--to", f"{url}/a")
    reports(broker, "told", live=1, trouble="cannot write to", refusal=None)
    obstacle.rmdir()
    goes_live(gateway, 2)
    reports(broker, "told", live=2, trouble=None)

    gateway_push(tmp_path, owner.bundle(3), "--to", f"{url}/b")
    reload(gateway, owner.site('source = "plant"\ntopic = "b"\nstatus_topic = false', top=source))
    goes_live(gateway, 3)
    assert json.loads(retained(broker, "told"))["live"] == "2"
    assert gateway.status()["sources"]["plant"]["connected"]

    reload(gateway, owner.site('source = "plan"\ntopic = "b"', top=source))
    says(gateway, "Did you mean `plant`?")
    wait_until(lambda: broker.log.count("Client box-model-m disconnected") == 2)


def test_a_brokers_refusals_are_told(site, owner, mosquitto, tmp_path):
    (tmp_path / "acl").write_text("topic read models/#\n")
    closed, small = mosquitto(f"acl_file {tmp_path}/acl"), mosquitto("max_packet_size 200")
    urls = [f"mqtt://127.0.0.1:{each.port}/models/m" for each in (closed, small)]
    done = gateway_push(tmp_path, owner.bundle(2), "--to", urls[0], "--to", urls[1])
    assert done.returncode == 1
    assert f"{urls[0]}: refused: the broker does not take it: Not authorized" in done.stdout
    assert f"{urls[1]}: refused: it is too large for the broker, which takes packets of up to 200" in done.stdout
    says(launched(site(owner.site(f'url = "{urls[0]}"'))), "the broker refuses its status: Not authorized")


def test_a_model_that_is_removed_is_no_longer_followed(site, owner, mosquitto):
    broker = mosquitto()
    keys = f'url = "mqtt://127.0.0.1:{broker.port}/m"\nclient_id = "box"'
    gateway = launched(site(owner.site(keys)))
    says(gateway, "following")
    reload(gateway, owner.site(keys + '\nprobation = "1m"'))
    reports(broker, "m/status/+", live=1)
    assert broker.log.count(" as box ") == 1
    reload(gateway, owner.site().partition("[models.m]")[0])
    wait_until(lambda: "Client box disconnected" in broker.log)
