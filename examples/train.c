/* Trains a small network on a sine wave, with AdamW and clipping by norm.
 *
 *     cc train.c $(fastopt info --cflags --libs) -o train && ./train [trace]
 *
 * The trace file gets the first weights, then each step's gradients and weights, as raw floats.
 * fastopt.AdamW in Python gives the same bits from the same gradients. */
#include <fastopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { HIDDEN = 24, SAMPLES = 64, STEPS = 500 };

/* y = sum of out * tanh(in * x + bias) */
typedef struct {
    float in[HIDDEN], bias[HIDDEN], out[HIDDEN];
} network;

/* Returns the mean squared error, and adds its gradient to `grad`. */
static float backward(const network *net, network *grad) {
    float loss = 0;
    for (int sample = 0; sample < SAMPLES; sample++) {
        float x = 6.0f * (float)sample / SAMPLES - 3, error = -sinf(x), h[HIDDEN];
        for (int i = 0; i < HIDDEN; i++) {
            h[i] = tanhf(net->in[i] * x + net->bias[i]);
            error += net->out[i] * h[i];
        }
        loss += error * error / SAMPLES;
        for (int i = 0; i < HIDDEN; i++) {
            float slope = 2 * error / SAMPLES, inner = slope * net->out[i] * (1 - h[i] * h[i]);
            grad->out[i] += slope * h[i];
            grad->in[i] += inner * x;
            grad->bias[i] += inner;
        }
    }
    return loss;
}

static void check(fastopt_status status) {
    if (status == FASTOPT_OK) return;
    fprintf(stderr, "fastopt: %s\n", fastopt_status_message(status));
    exit(1);
}

static void write_trace(FILE *trace, const network *net) {
    if (trace) fwrite(net, sizeof *net, 1, trace);
}

int main(int argc, char **argv) {
    FILE *trace = argc > 1 ? fopen(argv[1], "wb") : NULL;
    if (argc > 1 && !trace) return perror(argv[1]), 1;

    network net = {0}, grad = {0};
    for (int i = 0; i < HIDDEN; i++) {
        net.in[i] = sinf((float)i * 7);
        net.bias[i] = cosf((float)i * 3);
    }
    write_trace(trace, &net);

    /* Biases get no weight decay. */
    fastopt_rule decayed = fastopt_default_rule(FASTOPT_ADAMW);
    decayed.lr = 0.02;
    fastopt_rule plain = decayed;
    plain.weight_decay = 0;

    fastopt_param params[3] = {
        {.rule = &decayed, .size = HIDDEN, .weights = net.in, .grad = grad.in, .id = 0},
        {.rule = &decayed, .size = HIDDEN, .weights = net.out, .grad = grad.out, .id = 1},
        {.rule = &plain, .size = HIDDEN, .weights = net.bias, .grad = grad.bias, .id = 2},
    };
    void *state[3];
    for (int i = 0; i < 3; i++) {
        size_t bytes;
        check(fastopt_state_size(&params[i], NULL, &bytes));
        check(fastopt_state_init(&params[i], NULL, state[i] = malloc(bytes)));
    }

    fastopt_options options = {.max_grad_norm = 1, .zero_grads = true};
    for (int step = 0; step < STEPS; step++) {
        float loss = backward(&net, &grad);
        write_trace(trace, &grad);
        fastopt_result result;
        check(fastopt_step(params, 3, &options, &result));
        write_trace(trace, &net);
        if (step % 100 == 0 || step == STEPS - 1)
            printf("step %3d  gradient norm %.4f  loss %.6f\n", step, result.grad_norm, loss);
    }

    for (int i = 0; i < 3; i++) free(state[i]);
    return trace && fclose(trace) != 0;
}
