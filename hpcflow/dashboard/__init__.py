def mount(scheduler, board): pass
