def scaled(values, factor):
    return {"total": values.sum() * factor, "values": values * factor}
