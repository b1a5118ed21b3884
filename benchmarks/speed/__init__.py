"""Each kind of work beside its fastest peer. make bench EEDI=DIR NOTEBOOKS=DIR"""
