from benchmarks import engine_cost


def test_the_instant_workers_keep_up_with_the_engines_interface(monkeypatch):
    monkeypatch.setattr(engine_cost, "STEPS", 200)
    assert engine_cost.seconds_per_step(waiting=20) > 0
