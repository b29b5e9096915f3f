# Scratch for one thread, and the single steps that Python's solvers are built from.

cdef class Workspace:
    cdef Work w
    cdef Model copy  # a copy, so that a workspace may outlive its engine
    cdef const Model* m
    cdef Memory memory, model_memory
    cdef double* advantage

    def __dealloc__(self):
        free(self.w.careful)

    cdef int allocate(self, const Model* m, index count) except -1:
        cdef Work* w = &self.w
        cdef Memory memory = Memory()
        cdef index cells = count * padded(m.policy.observations * m.actions)
        cdef index pairs = count * m.n * m.actions, vector = count * m.length
        cdef index size = count * padded(m.policy.size)
        self.copy, self.m, self.memory = m[0], &self.copy, memory
        w.theta, w.gap, w.pi = memory.take(size), memory.take(cells), memory.take(cells)
        w.by_logit = w.gradient = memory.take(cells)
        w.reward, w.reward_size = memory.take(vector), memory.take(vector)
        w.leak, w.v, w.v_error = memory.take(vector), memory.take(vector), memory.take(vector)
        w.d, w.d_error = memory.take(vector), memory.take(vector)
        w.report = memory.take(count * padded(<int>FIELDS))
        w.anchored = <uint8_t*>memory.take(m.n // 8 + 1)
        if is_one_front(m):
            w.factors = memory.take(max(m.width * (count * m.width + WIDTH), 2 * pairs))
        else:
            w.flow = memory.take(count * row_start(&m.pattern, m.n))
        w.weights = memory.take(pairs)
        if is_one_front(m) and count > 1:  # lanes are done with the factors by then: spare L1
            w.q, w.q_error = w.factors, w.factors + pairs
        else:
            w.q, w.q_error = w.weights, memory.take(pairs)
        w.logit_error, self.advantage = memory.take(cells), memory.take(pairs)
        w.delta, w.slack = memory.take(count * m.actions), memory.take(count * m.actions)
        w.bonus = memory.take(count * m.policy.observations if m.entropy else 0)
        w.choice, w.pivot = memory.take(pairs if m.noisy else 0), memory.take(vector)
        if m.policy.features.value:
            w.logits, w.gradient = memory.take(max(cells, 2 * size)), memory.take(size)
        if m.horizon:
            w.visits, w.local = memory.take(m.horizon * vector), memory.take(6 * vector)
            w.pairs = memory.take(count * row_start(&m.pattern, m.n))
        elif m.budget:
            w.krylov = memory.take(2 * KRYLOV_VECTORS * vector)
        elif m.fronts.count:
            w.factors = memory.take(count * m.fronts.factor_size)
            w.stack = memory.take(count * m.fronts.stack_size)
            w.local = memory.take(2 * count * m.fronts.largest)
            w.waiting = <int64_t*>memory.take(m.fronts.count)
        w.threads = 1
        return 0

    cdef array_of(self, const double* x, tuple shape):
        array = np.empty(shape)
        memcpy(data(array), x, array.nbytes)
        return array

    cdef int put(self, array, double* x, index n) except -1:
        if array.size != n:
            raise ValueError("a kernel was given an array of the wrong size")
        memcpy(x, data(array), 8 * n)
        return 0

    def load(self, theta):
        """Take the policy at theta, with each probability right to its last digits."""
        self.put(theta, self.w.theta, self.m.policy.size)
        with nogil:
            set_precise_policy(self.m, &self.w)

    def load_probabilities(self, pi):
        """Take π(a|o) as given; it may rule actions out."""
        self.put(pi, self.w.pi, self.m.policy.observations * self.m.actions)
        self.put(pi - pi.max(1, keepdims=True), self.w.gap, pi.size)  # it marks the likeliest
        mix_observations(self.m, &self.w, self.w.pi)

    def probabilities(self):
        return self.array_of(self.w.pi, (self.m.policy.observations, self.m.actions))

    def factor(self, double discount, double lost, const uint8_t[::1] anchored not None):
        """Prepare to solve with I − discount·P_π, in which the anchored states absorb."""
        cdef Interrupt interrupt
        if self.m.horizon:
            raise TypeError("a horizon has sweeps, and no solves")
        memcpy(self.w.anchored, &anchored[0], self.m.n)
        start_listening(&interrupt)
        with nogil:
            factor(self.m, &self.w, self.w.leak, discount, lost, &interrupt)
        raise_if_stopped(&interrupt)

    def solve(self, double[:, ::1] rows not None, bint transposed, double tolerance):
        """Solve for each row in place. Return the levels to add, or None if a solve stalled."""
        cdef index i, n = self.m.n
        cdef double* x = self.w.v
        cdef Solved solved = Solved(0, 0, 0)
        cdef Interrupt interrupt
        cdef double[::1] levels = np.zeros(len(rows))
        start_listening(&interrupt)
        with nogil:
            for i in range(rows.shape[0]):
                memcpy(x, &rows[i, 0], 8 * n)
                fill(x + n, self.m.length - n, 0)
                if self.m.budget:
                    solved = solve_iteratively(
                        self.m, &self.w, transposed, x, tolerance, 0, &interrupt
                    )
                else:
                    solve(self.m, &self.w, transposed, x)
                memcpy(&rows[i, 0], x, 8 * n)
                levels[i] = solved.level
                if solved.residual == INFINITY or stopped(&interrupt, 100 * n):
                    break
        fill(x, self.m.length, 0)
        raise_if_stopped(&interrupt)
        return None if solved.residual == INFINITY else np.asarray(levels)

    def shape_rewards(self, double[:, ::1] potential not None, double[:, ::1] gain not None, bint paid):
        """Shape the rewards by a potential (n + 1, 2) and a gain (n, 2), both double-double.

        Returns each action's shaped reward less the likeliest's, its error, each state's mean,
        the error of that, and how far the rounding of π could move it.
        """
        cdef index s, a, n = self.m.n, A = self.m.actions
        cdef double[:, ::1] delta = np.empty((n, A)), error = np.empty((n, A))
        cdef double[:, ::1] by_state = np.zeros((3, n))
        cdef double top
        with nogil:
            for s in range(n):
                by_state[0, s] = shape_state(
                    self.m, &self.w, s, <Twofold*>&potential[0, 0], Twofold(gain[s, 0], gain[s, 1]),
                    paid, &delta[s, 0], &error[s, 0], &top,
                ).high
                for a in range(A):
                    by_state[1, s] += choice_in(self.m, &self.w, &top, A, s)[a] * error[s, a]
                by_state[2, s] = rounding_noise(self.m, &self.w, s, &delta[s, 0])
        return np.asarray(delta), np.asarray(error), *np.asarray(by_state)

    def residual(self, const double[::1] b not None, double[:, ::1] x not None, bint transposed):
        """b − M·x or b − Mᵀ·x, for a double-double x (n, 2); and the size of each entry's terms."""
        cdef double[:, ::1] out = np.zeros((self.m.length, 2))
        cdef double[::1] size = np.zeros(self.m.length)
        with nogil:
            precise_residual(
                self.m, &self.w, transposed, &b[0], <Twofold*>&x[0, 0], <Twofold*>&out[0, 0],
                &size[0],
            )
        return np.asarray(out)[: self.m.n].sum(1), np.asarray(size)[: self.m.n]

    def conclude(self, q, q_error, weight, weight_error, objective, Wanted wanted):
        """Apply the theorem, given J with its error and size. Returns report, ∇J and advantage."""
        cdef const Model* m = self.m
        cdef Work* w = &self.w
        self.put(q, w.q, m.n * m.actions)
        self.put(q_error, w.q_error, m.n * m.actions)
        self.put(weight, w.d, m.n)
        self.put(weight_error, w.d_error, m.n)
        fill(w.report, <int>FIELDS, 0)
        self.put(objective, w.report + <int>OBJECTIVE, 3)
        w.advantage = self.advantage
        with nogil:
            apply_theorem_precisely(m, w, w.d, w.d_error)
            judge(m, w.report, 1, wanted)
        return (
            self.array_of(w.report, (<int>FIELDS,)),
            self.array_of(w.gradient, (m.policy.size,)),
            self.array_of(w.advantage, (m.n, m.actions)),
        )

    def careful(self, Wanted wanted):
        """Take the careful path. Returns the report, gradient, π, occupancy, values, advantage."""
        cdef const Model* m = self.m
        cdef Work* w = &self.w
        cdef Interrupt interrupt
        start_listening(&interrupt)
        w.advantage = self.advantage
        with nogil:
            fill(w.report, <int>FIELDS, 0)
            w.report[<int>STATUS] = <int>evaluate_carefully(m, w, wanted, &interrupt)
        free(w.careful)
        w.careful = NULL
        raise_if_stopped(&interrupt)
        return (
            self.array_of(w.report, (<int>FIELDS,)),
            self.array_of(w.gradient, (m.policy.size,)),
            self.probabilities(),
            self.array_of(w.d, (m.n,)),
            self.array_of(w.v, (m.n,)),
            self.array_of(w.advantage, (m.n, m.actions)),
        )

    def sweep(self, table):
        """Fill in a horizon's values (T, n), or its advantages (T, n, A)."""
        cdef const Model* m = self.m
        cdef bint advantages = table.ndim == 3
        cdef double* out = <double*>data(table)
        cdef Interrupt interrupt
        start_listening(&interrupt)
        with nogil:
            if advantages:
                evaluate_horizon_precisely(m, &self.w, GRADIENT, out, &interrupt)
            else:
                self.w.history = out
                evaluate_horizon(m, &self.w, <double>EPS, GRADIENT, &interrupt)
                self.w.history = NULL
        raise_if_stopped(&interrupt)
