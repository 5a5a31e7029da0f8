from tests.simulated_gpu import cards as _cards


def get_cublas_handle():
    return 1 + _cards.current().slot
