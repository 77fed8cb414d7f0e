// A stable merge sort, in which each element finds its own place by binary search.

// Whether `a` sorts strictly before `b`. NaN is the largest number.
template <bool DESCENDING, typename T> __device__ bool precedes(T a, T b) {
  return DESCENDING ? b < a || (a != a && b == b) : a < b || (a == a && b != b);
}

// How many of `count` sorted keys come before `key`. Those that equal it do if `ties` is set.
template <bool DESCENDING, typename T> __device__ Index count_before(const T* keys, Index count, T key, bool ties) {
  Index low = 0;
  while (low < count) {
    const Index middle = low + (count - low) / 2;
    if (ties ? !precedes<DESCENDING>(key, keys[middle]) : precedes<DESCENDING>(keys[middle], key)) low = middle + 1;
    else count = middle;
  }
  return low;
}

// Where `keys[own]` goes when the keys from `first` to before `stop`, which are sorted in runs of `run`, are merged.
template <bool DESCENDING, typename T>
__device__ Index merged_place(const T* keys, Index first, Index stop, Index run, Index own) {
  Index place = first;
  for (; first < stop; first += run) {
    const Index count = minimum(run, stop - first);
    const bool is_own = first <= own && own < first + count;
    place += is_own ? own - first : count_before<DESCENDING>(keys + first, count, keys[own], first < own);
  }
  return place;
}

// Sorts `count` keys, and their `places` with them, by a team. Both arrays have as much room again, `spare` further on.
// No team of the block has more keys than `most`.
template <bool DESCENDING, typename T>
__device__ void sort_team(const RowTeam& team, T* keys, int64* places, Index count, Index most, Index spare) {
  Index from = 0;
  for (Index run = 1; run < most || from != 0; run *= 2, from = spare - from) {
    team.sync();
    for (Index i = team.member; i < count; i += team.size) {
      const Index first = i & -(2 * run), stop = minimum(first + 2 * run, count);
      const Index to = spare - from + merged_place<DESCENDING>(keys + from, first, stop, run, i);
      keys[to] = keys[from + i], places[to] = places[from + i];
    }
  }
}

// A key and its place in a row, which breaks ties. A place of -1 stands for no element.
template <bool DESCENDING, typename T> struct Ranked {
  T key;
  Index place;
  __device__ bool before(Ranked other) const {
    return precedes<DESCENDING>(key, other.key) || (!precedes<DESCENDING>(other.key, key) && place < other.place);
  }
  __device__ Ranked first(Ranked other) const {
    return other.place >= 0 && (place < 0 || other.before(*this)) ? other : *this;
  }
  // As `first`, but it passes over an `other` that does not come after `last`.
  __device__ Ranked first_after(Ranked last, Ranked other) const {
    return last.place < 0 || last.before(other) ? first(other) : *this;
  }
  __device__ Ranked first_in(const RowTeam& team) const {
    return team.reduce(*this, [](Ranked a, Ranked b) { return a.first(b); });
  }
};

template <bool DESCENDING, typename T>
__device__ Ranked<DESCENDING, T> swapped(Ranked<DESCENDING, T> value, int distance) {
  return {swapped(value.key, distance), swapped(value.place, distance)};
}
