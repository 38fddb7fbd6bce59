/* The list of rules. */
#pragma once

#include "rule.h"

#include "adadec.h"
#include "adadelta.h"
#include "adagrad.h"
#include "adam.h"
#include "adamax.h"
#include "lion.h"
#include "nadam.h"
#include "radam.h"
#include "rmsprop.h"
#include "sgd.h"

#define EACH_RULE(X)      \
    X(SGD, sgd)           \
    X(ADAGRAD, adagrad)   \
    X(RMSPROP, rmsprop)   \
    X(ADADELTA, adadelta) \
    X(ADADEC, adadec)     \
    X(ADAM, adam)         \
    X(ADAMAX, adamax)     \
    X(NADAM, nadam)       \
    X(RADAM, radam)       \
    X(LION, lion)
