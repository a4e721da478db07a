"""The shop example on two real gateways."""

import json
import queue

from paho.mqtt.client import CallbackAPIVersion, Client

from gateway.examples.catalog import example_folder
from hil.harness import wait_until
from tests.peers.sites import site_of

TOTALS = "SELECT products, sold_out, value_cents FROM store_stock"


def test_a_sale_at_one_gateway_makes_the_cart_at_the_other_react(tmp_path):
    shop = example_folder("shop")
    config = (shop / "gateway.toml").read_text().replace('"inventory.csv"', f'"{shop / "inventory.csv"}"')
    config = 'peers.borrow_time = "10m"\n' + config
    with site_of(tmp_path, east=config, west=config) as (east, west):
        heard, cart = queue.SimpleQueue(), Client(CallbackAPIVersion.VERSION2)
        cart.on_message = lambda _, __, message: heard.put((message.topic, json.loads(message.payload)))
        cart.on_subscribe = lambda *_: heard.put("subscribed")
        cart.connect("127.0.0.1", west.mqtt_port)
        cart.subscribe("shop/anna/stock", 1)
        cart.loop_start()
        try:
            assert heard.get(timeout=30) == "subscribed"
            for gateway, name, quantity in [(west, "anna", 1), (east, "ben", 11)]:
                change = {"cart": name, "change_id": 1, "sku": "kettle", "quantity": quantity}
                assert gateway.post("cart_changes", change)[1]["reservations"][0]["ok"]
            assert heard.get(timeout=30) == ("shop/anna/stock", {"cart": "anna", "sku": "kettle", "sold_out": True})
            expected = [(3, 1, 40 * 650 + 20 * 2_200)]
            wait_until(lambda: east.sql(TOTALS) == west.sql(TOTALS) == expected, "both gateways' totals")

            east.post("deliveries", {"sku": "kettle", "delivery_id": 1, "quantity": 20})
            assert heard.get(timeout=30) == ("shop/anna/stock", {"cart": "anna", "sku": "kettle", "sold_out": False})
        finally:
            cart.disconnect()
            cart.loop_stop()
