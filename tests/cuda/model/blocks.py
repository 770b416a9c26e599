"""A launch's threads, as greenlets that give way to each other at barriers."""


def barrier():
    from greenlet import getcurrent

    getcurrent().parent.switch()


def run_block(thread_function, order, on_turn):
    """Each thread in that order runs up to the next barrier, after `on_turn(thread, barriers)`."""
    from greenlet import greenlet

    team, barriers = {number: greenlet(thread_function) for number in order}, 0
    while True:
        for number, thread in team.items():
            on_turn(number, barriers)
            thread.switch()
        ended = {thread.dead for thread in team.values()}
        assert len(ended) == 1, "some threads missed a barrier"
        if ended.pop():
            return
        barriers += 1
