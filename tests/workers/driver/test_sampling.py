from workers.driver import sampling


def test_steps_are_timed_seldom_but_soon_after_a_change_of_pace(monkeypatch):
    class Runner:
        now, step_seconds = 0.0, 0.05

        def run(self, schedule, feeds, sizes, timed=False):
            self.now += self.step_seconds

        def times(self):
            self.now += 0.1

    class Plan:
        _schedule = None

    runner, plan, samples = Runner(), Plan(), []
    monkeypatch.setattr(sampling, "monotonic", lambda: runner.now)
    sampler = sampling.Sampler(runner)
    sampler.listeners.append(samples.append)

    def timed_within(seconds):
        samples.clear()
        end = runner.now + seconds
        while runner.now < end:
            sampler.run(plan, [])
        return len(samples)

    assert timed_within(5) >= 4
    assert timed_within(100) <= 11
    runner.step_seconds = 0.15
    assert timed_within(5) >= 4
    assert timed_within(100) <= 14
