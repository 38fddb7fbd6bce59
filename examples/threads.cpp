// An engine with threads of its own lends them to fastopt, and gets the same bits as on one thread.
#include <fastopt.h>

#include <cmath>
#include <condition_variable>
#include <cstdio>
#include <functional>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <vector>

// Stands for the engine's scheduler.
class Team {
  public:
    explicit Team(int size) {
        for (int i = 0; i < size; i++) threads_.emplace_back([this] { serve(); });
    }

    ~Team() {
        for_each(0, nullptr);
        for (auto &thread : threads_) thread.join();
    }

    // Returns once task(0) to task(count - 1) have run. An empty task dismisses the team.
    void for_each(int count, std::function<void(int)> task) {
        std::unique_lock lock(mutex_);
        dismissed_ = !task;
        task_ = std::move(task);
        unclaimed_ = unfinished_ = count;
        changed_.notify_all();
        changed_.wait(lock, [this] { return unfinished_ == 0; });
    }

    int size() const { return static_cast<int>(threads_.size()); }
    int tasks_run() const { return tasks_run_; }

  private:
    void serve() {
        std::unique_lock lock(mutex_);
        while (true) {
            changed_.wait(lock, [this] { return dismissed_ || unclaimed_ > 0; });
            if (dismissed_) return;
            int index = --unclaimed_;
            lock.unlock();
            task_(index);
            lock.lock();
            tasks_run_++;
            if (--unfinished_ == 0) changed_.notify_all();
        }
    }

    std::mutex mutex_;
    std::condition_variable changed_;
    std::function<void(int)> task_;
    int unclaimed_ = 0, unfinished_ = 0, tasks_run_ = 0;
    bool dismissed_ = false;
    std::vector<std::thread> threads_;
};

// All that fastopt needs to know of the team.
static fastopt_options run_on(Team &team) {
    fastopt_options options{};
    options.parallel_for = [](void *context, fastopt_work work, void *job, int32_t count) {
        static_cast<Team *>(context)->for_each(count, [=](int index) { work(job, index); });
    };
    options.parallel_context = &team;
    options.threads = team.size();
    return options;
}

static void check(fastopt_status status) {
    if (status != FASTOPT_OK) throw std::runtime_error(fastopt_status_message(status));
}

// Pulls a million weights towards a sine wave.
static std::vector<float> train(fastopt_options options) {
    std::vector<float> weights(1'000'000), grad(weights.size());
    fastopt_rule rule = fastopt_default_rule(FASTOPT_ADAM);
    rule.lr = 0.1;
    options.max_grad_norm = 100;

    fastopt_param param{};
    param.rule = &rule;
    param.size = static_cast<int64_t>(weights.size());
    param.weights = weights.data();
    param.grad = grad.data();
    size_t bytes;
    check(fastopt_state_size(&param, nullptr, &bytes));
    std::vector<char> state(bytes);
    check(fastopt_state_init(&param, nullptr, state.data()));

    for (int step = 0; step < 10; step++) {
        for (size_t i = 0; i < grad.size(); i++)
            grad[i] = weights[i] - std::sin(static_cast<float>(i));
        check(fastopt_step(&param, 1, &options, nullptr));
    }
    return weights;
}

int main() {
    Team team(4);
    bool same = train(run_on(team)) == train(fastopt_options{});
    std::printf("the team ran %d tasks, with %s weights as one thread\n", team.tasks_run(),
                same ? "the same" : "NOT the same");
    return same ? 0 : 1;
}
