from pyllama.lru import LruCache


def test_the_least_recently_used_value_goes_first():
    cache = LruCache(3)
    for key in "abc":
        cache.put(key, key.upper())
    assert (cache.get("a"), cache.peek("b"), cache.get("z")) == ("A", "B", None)
    cache.put("d", "D")
    assert list(cache.values()) == ["C", "A", "D"]
    assert (cache.pop("a"), cache.pop("a"), len(cache)) == ("A", None, 2)


def test_values_are_dropped_until_their_sizes_fit():
    cache = LruCache(max_size=5, size_of=len)
    for value in ("aa", "b", "cc", "ddd"):
        cache.put(value[0], value)
    assert list(cache.values()) == ["cc", "ddd"]
    assert cache.put("e", "eeeeee") == "eeeeee"
    assert not cache


def test_a_kept_none_is_not_made_again():
    cache, made = LruCache(2), []
    for key in "abaca":
        assert cache.get_or_make(key, lambda key=key: made.append(key)) is None
    assert made == ["a", "b", "c"]
