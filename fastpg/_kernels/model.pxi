# What an evaluation reads (Model), what it writes (Work), and how it rates itself (report).
#
# States are 0..n−1, and column n is the end of the episode. Vectors have `length` entries and
# are zero from n on.

cpdef enum Wanted:
    OBJECTIVE_ONLY
    GRADIENT
    DETAILS  # the occupancy, the values and the advantage too
    ADVANTAGE  # the same, for a caller that does not use the gradient's digits

cpdef enum Status:
    ACCEPTED
    IMPROVABLE  # no warning is due, but more care may gain digits
    INACCURATE
    NOT_FINITE
    BAD_THETA
    NO_MEMORY

cpdef enum Field:  # of a report
    OBJECTIVE
    OBJECTIVE_ERROR
    OBJECTIVE_SIZE  # Σ d·π·|reward|, before rewards of both signs can cancel it
    GRADIENT_SIZE
    GRADIENT_ERROR
    TERM_SIZE  # max |d·π·advantage|, before features and observations can cancel it
    TERM_ERROR
    ADVANTAGE_SIZE
    ADVANTAGE_ERROR
    UNIT_TERM  # max d·π·(1 − π): the size of a term whose advantage is 1
    # An error that all entries share, however small they are. Elimination leaves none.
    OCCUPANCY_NOISE
    VALUE_NOISE
    STATUS
    FIELDS

cdef double TOLERANCE = 1e-10

cdef struct Model:
    index n, actions, length, width
    index horizon  # 0 without one
    index class_count  # recurrent classes under average reward, else 0
    double gamma, entropy
    double offset  # taken out of `offset_rewards`, which it leaves smaller everywhere
    double reward_size, offset_reward_size  # the largest of each
    double rounding, depth  # a solve's relative error is EPS·(rounding + depth / 2) at most
    double objective_tolerance  # for the bound on the error of J
    bint ends, noisy
    bint small  # few enough states for the last rung of the ladder
    bint even  # the states have values of much the same size
    bint spread_start  # the start's `evenness` alone sets the tolerance of an iteration
    bint bare_table  # a table of logits, one row for each state, with no mask and no entropy
    bint careful_first  # small enough to go from the fast path straight to the careful one
    Policy policy
    Rows observation_matrix  # Pr(o | s)
    Rows outcomes  # Pr(s′ | s, a), sparse
    Rows moves  # the same, dense where that is faster
    Rows contrasts  # of a small dense model: each later action's row less the first action's
    Rows pattern  # of the flows W = γ·P_π
    Rows slots  # `moves`, with each column replaced by its place in the row of `pattern`
    const double* start
    const double* reward  # (n, A), with its rounding error in reward_low
    const double* reward_low
    const double* offset_rewards
    const int32_t* equivalent_action  # the first action with the same outcomes
    const uint8_t* recurrent  # NULL when no state is transient under average reward
    Fronts fronts
    index budget  # products for the iterative solver; 0 to eliminate
    const double* shadow

cdef struct Work:
    # Each double* holds `real`s, apart from those of the iterative solver.
    double *theta
    double *logits
    double *gap
    double *pi
    double *bonus  # τ·entropy, by observation
    double *choice  # π(a|s), when observations are noisy
    double *reward  # by state, centred
    double *reward_size
    double *leak
    double *weights  # scratch (n, A)
    double *flow
    double *factors
    double *stack
    double *local
    double *v
    double *v_error
    double *d
    double *d_error
    double *q
    double *q_error
    double *delta
    double *slack
    double *advantage
    double *by_logit
    double *logit_error
    double *gradient
    double *report
    double *pivot
    double *krylov
    double *visits  # (T, length), for a horizon
    double *pairs
    double *history  # where to write each step's values, or NULL
    double *careful  # allocated on first use
    const double *next_in  # a batch's rows that will soon be read, or NULL; and written
    const double *next_out
    int64_t *waiting
    uint8_t *anchored  # states that are made absorbing
    double discount, lost  # of the flows; and 1 − discount, with all its digits
    index threads


cdef inline bint is_one_front(const Model* m) noexcept nogil:
    return not (m.horizon or m.budget or m.fronts.count)


cdef inline const real* choice_in(
    const Model* m, Work* w, const real* _like, index A, index s
) noexcept nogil:
    """π(·|s)."""
    if m.noisy:
        return <real*>w.choice + s * A
    return <real*>w.pi + m.observation_matrix.column[s] * A


cdef inline real bonus_in(const Model* m, Work* w, const real* like, index s) noexcept nogil:
    cdef real bonus = constant(like, 0)
    if m.entropy:
        multiply(&m.observation_matrix, m.observation_matrix.value, s, 1, <real*>w.bonus, &bonus)
    return bonus


cdef inline real visit_error(const Model* m, real rounding, const real* d) noexcept nogil:
    """The relative error of an occupancy, which grows with the steps needed to reach a state."""
    cdef real steps = constant(d, 0 if m.class_count and m.depth > 1000 else m.depth)
    cdef index s
    if not m.class_count:
        steps = summed(d, m.length)
    elif m.depth > 1000:  # only the states whose share does not underflow can be on the way
        for s in range(m.n):
            steps += smaller(d[s] * 1e290, constant(d, 1))
    return rounding + smaller(steps, constant(d, m.depth)) * (EPS / 2)


cdef inline Status rate_objective(const Model* m, const double* report, index step) noexcept nogil:
    cdef double size = fabs(report[<int>OBJECTIVE * step])
    cdef double error = report[<int>OBJECTIVE_ERROR * step]
    if error <= m.objective_tolerance * size + 1e-300:
        return ACCEPTED
    if error > 1e-12 * report[<int>OBJECTIVE_SIZE * step]:
        return INACCURATE
    # The rewards cancel, down to their rounding. The bound is then some 100 times the true error,
    # and what lies within it is taken for zero. Only a small model can afford more digits.
    return INACCURATE if m.small and 100 * TOLERANCE * size < error < size / 4 else IMPROVABLE


cdef inline Status rate(double size, double error, double zero) noexcept nogil:
    """An answer that cannot be told from 0, with an error below `zero`, is no fault."""
    if error <= TOLERANCE * size + 1e-300:
        return ACCEPTED
    return IMPROVABLE if size <= 4 * error and error <= zero else INACCURATE


cdef inline Status worse(Status a, Status b) noexcept nogil:
    return a if a > b else b


cdef Status judge(const Model* m, double* report, index step, Wanted wanted) noexcept nogil:
    """Rate one policy's report, whose fields lie `step` apart."""
    if report[<int>STATUS * step] == <int>BAD_THETA:
        return BAD_THETA
    cdef double size = report[<int>TERM_SIZE * step], error = report[<int>TERM_ERROR * step]
    cdef double gradient_size = report[<int>GRADIENT_SIZE * step]
    cdef double gradient_error = report[<int>GRADIENT_ERROR * step]
    cdef double advantage_size = report[<int>ADVANTAGE_SIZE * step]
    cdef double advantage_error = report[<int>ADVANTAGE_ERROR * step]
    cdef double total = report[<int>OBJECTIVE * step] + report[<int>OBJECTIVE_ERROR * step]
    total += (size + error) + (gradient_size + gradient_error) + (advantage_size + advantage_error)
    # A horizon's sum over time cancels in float64; all else that is zero is so to double-double.
    cdef double zero = m.reward_size * (TOLERANCE if m.horizon else 1e-22)
    cdef Status status = rate_objective(m, report, step)
    if wanted == GRADIENT or wanted == DETAILS:
        status = worse(status, rate(size, error, zero * report[<int>UNIT_TERM * step]))
        # Where features cancel the terms, digits to spare keep their sum accurate too.
        if m.careful_first and gradient_error > 10 * TOLERANCE * gradient_size + 1e-299:
            status = worse(status, IMPROVABLE if error > TOLERANCE / 50 * size else ACCEPTED)
    if wanted >= DETAILS:
        status = worse(status, rate(advantage_size, advantage_error, zero))
    if total * 0 != 0:
        status = NOT_FINITE
    report[<int>STATUS * step] = <int>status
    return status
