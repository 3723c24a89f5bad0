import pytest

from benchmarks.attainment import ELASTIC, fifo
from benchmarks.simulator import H100, simulate
from benchmarks.traffic import MIX, Arrival, arrivals, attainment, load_served

LONE = [Arrival(0, (1024, 28), 60)]


@pytest.mark.parametrize(("degree", "published"), [(1, 4.30), (4, 1.63)])
def test_a_lone_request_takes_the_time_that_the_rates_were_taken_from(degree, published):
    assert simulate(H100, fifo(degree), 8, LONE) == [pytest.approx(published, rel=0.06)]


@pytest.mark.slow
def test_elastic_is_as_quick_as_one_team_and_meets_the_deadlines_that_fifo_misses():
    assert simulate(H100, ELASTIC, 8, LONE) == [pytest.approx(simulate(H100, fifo(8), 8, LONE)[0], rel=0.1)]
    trace = arrivals(MIX, H100.alone, busy=6, count=200)
    assert attainment(trace, simulate(H100, ELASTIC, 8, trace)) >= 0.95
    assert all(attainment(trace, simulate(H100, fifo(degree), 8, trace)) < 0.95 for degree in (1, 2, 4, 8))


@pytest.mark.slow
def test_a_thousand_devices_answer_every_request():
    trace = arrivals(MIX, H100.alone, busy=500, count=200)
    assert attainment(trace, simulate(H100, ELASTIC, 1024, trace)) == 1


def test_the_load_served_is_where_the_curve_first_crosses_the_target():
    assert load_served({0.2: 1.0, 0.4: 0.9, 0.6: 0.99}) == pytest.approx(0.3)
    assert load_served({0.2: 0.9}) == pytest.approx(0.1)
