"""Each example against a plain computation over its simulator's events."""

from collections import Counter, defaultdict
from datetime import UTC, datetime
from decimal import ROUND_HALF_UP, Decimal
from statistics import fmean, median, pstdev

import numpy as np
import onnxruntime
import pytest

from gateway.examples.catalog import example_folder
from models import card_fraud

MINUTE_MS, HOUR_MS, DAY_MS = 60_000, 3_600_000, 86_400_000


def risks(model, features):
    session = onnxruntime.InferenceSession(model)
    return session.run(["probabilities"], {"X": np.array(features, np.float32)})[0][:, 1].tolist()


def within(history, span_ms):
    return [each for each in history if each["ts"] >= history[-1]["ts"] - span_ms]


def test_pump(play):
    site, histories, features = play("pump", 60), defaultdict(list), []
    for pump, _, body in site.sent():
        histories[pump].append(body)
        recent = {name: [each[name] for each in histories[pump][-20:]] for name in body}
        others = [fmean(recent[name]) for name in ("temperature", "current", "flow")]
        features.append([fmean(recent["vibration"]), pstdev(recent["vibration"]), *others])
    expected = risks(site.folder / "wear.onnx", features)
    assert site.column("SELECT risk FROM health ORDER BY _seq") == pytest.approx(expected, abs=1e-4)

    alarms, worn_since = [], {}
    for (pump, _, body), risk in zip(site.sent(), expected, strict=True):
        if risk > 0.9:
            worn_since.setdefault(pump, body["ts"] * 1_000)
        elif risk < 0.5 and pump in worn_since:
            alarms.append(("worn", pump, worn_since.pop(pump), body["ts"] * 1_000))
    assert [alarm[1] for alarm in alarms] == ["pump-2"]
    assert site.rows("SELECT name, key, raised_at, cleared_at FROM alarms") == alarms
    site.wait(4)
    assert sorted(site.column("SELECT key FROM alarms WHERE name = 'silent'")) == sorted(histories)


def test_card_fraud(play):
    site, histories, features = play("card-fraud", 50), defaultdict(list), []
    for terminal, _, body in site.sent():
        (history := histories[body["card"]]).append(body | {"terminal": terminal})
        recent, usual = within(history, 10 * MINUTE_MS), median(each["cents"] for each in within(history, 30 * DAY_MS))
        features.append([body["cents"], body["cents"] / usual, len(recent), len({each["terminal"] for each in recent})])
    balances, reasons = {row["card"]: int(row["balance"]) for row in site.csv_rows("accounts.csv")}, []
    expected = risks(site.folder / "fraud.onnx", features)
    for (_, _, body), risk in zip(site.sent(), expected, strict=True):
        is_short = balances[body["card"]] < body["cents"]
        reasons.append("suspected fraud" if risk > 0.8 else "insufficient funds" if is_short else None)
        balances[body["card"]] -= 0 if reasons[-1] else body["cents"]
    assert set(reasons) == {None, "suspected fraud", "insufficient funds"}
    assert [each["risk"] for each in site.messages("/decision")] == pytest.approx(expected, abs=1e-5)
    assert [each["reason"] for each in site.messages("/decision")] == reasons
    assert dict(site.rows("SELECT * FROM accounts")) == balances

    matches = []
    for card, history in histories.items():
        tries = []
        for payment in history:
            if payment["cents"] < 200:
                tries.append(payment["ts"])
            elif payment["cents"] >= 10_000 and len(tries) >= 3 and payment["ts"] - tries[-3] <= 10 * MINUTE_MS:
                matches.append((card, payment["cents"], payment["ts"] * 1_000))
                tries = []
    site.finish()
    assert len(matches) > 3
    assert sorted(site.rows("SELECT card, cents, pattern_end FROM card_testing")) == sorted(matches)


def test_the_recipe_rebuilds_the_fraud_model(tmp_path):
    assert card_fraud.build(tmp_path / "fraud.onnx") > 0.9
    features, _ = card_fraud.simulated_features(seed=3)
    rebuilt, shipped = (
        np.array(risks(each / "fraud.onnx", features)) for each in (tmp_path, example_folder("card-fraud"))
    )
    assert np.mean((rebuilt > 0.8) == (shipped > 0.8)) > 0.999


def test_telco(play):
    site, histories, blocked, expected = play("telco", 50), defaultdict(list), {"premium-9": "reported scam"}, []
    for _, _, call in site.sent():
        (history := histories[call["caller"]]).append(call)
        callees = len({each["callee"] for each in within(history, MINUTE_MS)})
        premium_calls = sum(each["premium"] for each in within(history, HOUR_MS))
        if callees > 8 or premium_calls > 5:
            blocked.setdefault(call["caller"], "dialler" if callees > 8 else "premium abuse")
        is_blocked = call["caller"] in blocked or call["callee"] in blocked
        expected.append((callees, premium_calls, "block" if is_blocked else "connect"))
    assert [(each["callees"], each["premium_calls"], each["verdict"]) for each in site.messages("/verdict")] == expected
    assert dict(site.rows("SELECT number, why FROM blocklist")) == blocked
    assert set(blocked.values()) == {"reported scam", "dialler", "premium abuse"}


def test_ledger(play):
    site, balances, answers, expected = play("ledger", 300), dict.fromkeys(range(1, 101), 10_000), {}, []
    for client, _, body in site.sent():
        key, payer, payee, cents = (client, body["transfer_id"]), body["payer"], body["payee"], body["cents"]
        if key not in answers:
            if payee not in balances:
                answers[key] = ("unknown account", None)
            elif balances[payer] < cents:
                answers[key] = ("insufficient funds", None)
            else:
                balances[payer] -= cents
                balances[payee] += cents
                answers[key] = (None, balances[payer])
        expected.append(answers[key])
    assert len(expected) > len(answers)
    assert {reason for reason, _ in expected} == {None, "unknown account", "insufficient funds"}
    assert [(each["reason"], each["balance"]) for each in site.messages("/outcome")] == expected
    assert dict(site.rows("SELECT * FROM accounts")) == balances

    for number, (payer, payee, cents) in enumerate([(1, 2, -5), (1, 2, 0), (1, 1, 1), (0, 1, 1)]):
        site.feed({"client": "app-9", "transfer_id": number, "payer": payer, "payee": payee, "cents": cents})
    assert [each["reason"] for each in site.messages("app-9/outcome")] == ["bad transfer"] * 3 + ["unknown account"]
    site.wait(6)
    assert site.messages("/books") == [{"accounts": 100, "total": 1_000_000, "lowest": min(balances.values())}]


def test_prices(play):
    site, windows = play("prices", 30), defaultdict(list)
    for symbol, _, trade in site.sent():
        for minutes in range(1, 6):
            windows[symbol, (trade["ts"] // MINUTE_MS + minutes) * MINUTE_MS * 1_000].append(trade)
    site.finish()
    rows = site.dicts("moving_average")
    assert sorted((row["symbol"], row["window_end"]) for row in rows) == sorted(windows)
    for row in rows:
        trades = sorted(windows[row["symbol"], row["window_end"]], key=lambda trade: trade["ts"])
        prices, sizes = ([trade[name] for trade in trades] for name in ("price", "size"))
        got = [row[name] for name in ("trades", "average", "weighted_average", "last_price")]
        assert got == pytest.approx([len(trades), fmean(prices), fmean(prices, sizes), prices[-1]], rel=1e-12)


def test_daily_totals(play):
    site, days, overall = play("daily-totals", 40), defaultdict(list), defaultdict(list)
    for client, _, sale in site.sent():
        days[client, datetime.fromtimestamp(sale["ts"] / 1_000, UTC).date().isoformat()].append(sale["cents"])
        overall[client].append(sale["cents"])
    site.finish()
    assert sorted(site.rows("SELECT client, day, sales, total_cents, largest_cents FROM daily")) == sorted(
        (*key, len(cents), sum(cents), max(cents)) for key, cents in days.items()
    )
    assert sorted(site.rows("SELECT client, sales, total_cents FROM overall")) == sorted(
        (client, len(cents), sum(cents)) for client, cents in overall.items()
    )


def test_smart_meter(play):
    site, charges = play("smart-meter", 22), defaultdict(list)
    for meter, _, body in site.sent():
        moment = datetime.fromisoformat(body["reading_datetime"])
        is_peak = moment.weekday() < 5 and 14 <= moment.hour < 20
        cents_per_kwh = Decimal("51.45" if is_peak else "21.90" if 7 <= moment.hour < 22 else "13.25")
        charges[meter, f"{moment:%Y-%m}"].append(Decimal(str(body["general_supply_kwh"])) * cents_per_kwh)
    site.finish()
    assert len(charges["meter-1", "2024-04"]) == 30 * 48 + 2  # the clocks went back
    assert sorted(site.rows("SELECT customer_id, month, readings, cents FROM bills")) == sorted(
        (*key, len(cents), int(sum(cents).quantize(1, ROUND_HALF_UP))) for key, cents in charges.items()
    )


def test_prepaid(play):
    site = play("prepaid", 100)
    credit = {row["subscriber"]: int(row["credit"]) for row in site.csv_rows("subscribers.csv")}
    terms = {"light": (500, 50), "regular": (1_000, 200), "heavy": (2_000, 600)}
    bonus, open_offers, histories, offers, charges = Counter(), {}, defaultdict(list), [], []
    for who, kind, body in site.sent():
        if kind == "top-up":
            least_cents, mb = terms.get(open_offers.pop(who, None), (0, 0))
            credit[who] += body["cents"]
            bonus[who] += mb if body["cents"] >= least_cents else 0
            continue
        histories[who].append(body)
        cents = 2 * max(0, body["mb"] - bonus[who])
        charges.append(cents if cents <= credit[who] else None)
        if cents <= credit[who]:
            credit[who], bonus[who] = credit[who] - cents, max(0, bonus[who] - body["mb"])
            if credit[who] < 200 and who not in open_offers:
                daily_mb = sum(each["mb"] for each in within(histories[who], DAY_MS))
                open_offers[who] = "heavy" if daily_mb >= 300 else "regular" if daily_mb >= 150 else "light"
                offers.append({"subscriber": who, "offer": open_offers[who], "daily_mb": daily_mb})
    assert {None, 0} < set(charges)
    assert [each["cents"] for each in site.messages("/charge")] == charges
    assert site.messages("/offer") == offers
    assert sorted(site.rows("SELECT * FROM subscribers")) == [
        (who, credit[who], bonus[who], open_offers.get(who)) for who in sorted(credit)
    ]


def test_shop(play):
    site = play("shop", 200)
    stock, prices, reorder_at = (
        {row["sku"]: int(row[name]) for row in site.csv_rows("inventory.csv")}
        for name in ("available", "cents", "reorder_at")
    )
    carts, reasons, totals, low, alarms = defaultdict(Counter), [], [], set(), []
    wishes, news = defaultdict(set), []
    for name, kind, body in site.sent():
        if kind == "checkout":
            totals.append(sum(prices[sku] * quantity for sku, quantity in carts.pop(name, {}).items()))
            if totals[-1]:
                wishes.pop(name, None)
            continue
        sku, taken = (name, -body["quantity"]) if kind == "delivery" else (body["sku"], body["quantity"])
        if kind == "change":
            is_absent = carts[name][sku] + taken < 0
            reasons.append("out of stock" if taken > stock[sku] else "not in the cart" if is_absent else None)
            if reasons[-1] == "out of stock":
                wishes[name].add(sku)
            if reasons[-1]:
                continue
            carts[name][sku] += taken
            wishes[name].discard(sku)
        stock[sku] -= taken
        if 0 in (stock[sku], stock[sku] + taken):
            told = {cart for cart in carts if carts[cart][sku] > 0} | {cart for cart in wishes if sku in wishes[cart]}
            news += [(cart, sku, stock[sku] == 0) for cart in told]
        if stock[sku] > 2 * reorder_at[sku] if sku in low else stock[sku] <= reorder_at[sku]:
            low ^= {sku}
            alarms.append((sku, "raised" if sku in low else "cleared"))
    assert ("out of stock" in reasons, ("kettle", "cleared") in alarms) == (True, True)
    assert [each["reason"] for each in site.messages("/reservation")] == reasons
    assert [(each["total_cents"] or 0, each["ok"]) for each in site.messages("/order")] == [(n, n > 0) for n in totals]
    assert dict(site.rows("SELECT sku, available FROM inventory")) == stock
    assert {sold_out for _, _, sold_out in news} == {True, False}
    assert sorted(tuple(each.values()) for each in site.messages("/stock")) == sorted(news)
    values = {sku: stock[sku] * prices[sku] for sku in stock}
    by_category = {"appliances": values["kettle"], "crockery": values["mug"] + values["teapot"]}
    assert dict(site.rows("SELECT category, value_cents FROM category_stock")) == by_category
    assert site.rows("SELECT products, value_cents FROM store_stock") == [(3, sum(values.values()))]
    assert [(each["key"], each["state"]) for each in site.messages(tuple(f"low_stock/{s}" for s in stock))] == alarms
