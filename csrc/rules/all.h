/* The list of rules. A rule's kind is its position, so add new ones at the end. */
#pragma once

#include "rule.h"

#include "adadec.h"
#include "adadelta.h"
#include "adafactor.h"
#include "adagrad.h"
#include "adam.h"
#include "adamax.h"
#include "ademamix.h"
#include "asgd.h"
#include "ftrl.h"
#include "lamb.h"
#include "lars.h"
#include "lion.h"
#include "nadam.h"
#include "radam.h"
#include "rmsprop.h"
#include "rprop.h"
#include "schedule_free.h"
#include "sgd.h"
#include "stable_adamw.h"

/* SHARED_FORMULA(name, other) has traits of its own, and the other rule's code. */
#define EACH_RULE(RULE, SHARED_FORMULA) \
    RULE(sgd)                           \
    RULE(adagrad)                       \
    RULE(rmsprop)                       \
    RULE(adadelta)                      \
    RULE(adadec)                        \
    RULE(adam)                          \
    SHARED_FORMULA(adamw, adam)         \
    RULE(adamax)                        \
    RULE(nadam)                         \
    RULE(radam)                         \
    RULE(lion)                          \
    RULE(ademamix)                      \
    RULE(asgd)                          \
    RULE(rprop)                         \
    RULE(ftrl)                          \
    RULE(schedule_free)                 \
    RULE(lamb)                          \
    RULE(lars)                          \
    RULE(stable_adamw)                  \
    RULE(adafactor)
