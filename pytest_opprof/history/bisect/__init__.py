"""`opprof bisect`: the search, and the measurements that answer its questions."""
