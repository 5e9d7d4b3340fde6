/* Balances a pole with an exported policy, in C alone.

   canter train ppo CartPole-v1 --out runs/cartpole
   canter export runs/cartpole policy.c
   cc -std=c99 -O2 -I. examples/cartpole.c policy.c -o cartpole -lm && ./cartpole */
#include <math.h>
#include <stdio.h>

#include "policy.h"

enum { PLACE, SPEED, ANGLE, SPIN };

/* Gymnasium's CartPole-v1. In your program, this is where the motor is driven and the sensors are read. */
static void push(float *obs, int to_the_right) {
    const float mass = 1.1f, pole_mass = 0.1f, half_length = 0.5f, seconds = 0.02f;
    const float sine = sinf(obs[ANGLE]), cosine = cosf(obs[ANGLE]), moment = pole_mass * half_length;
    const float drive = ((to_the_right ? 10 : -10) + moment * obs[SPIN] * obs[SPIN] * sine) / mass;
    const float turning = (9.8f * sine - cosine * drive) / (half_length * (4.f / 3 - pole_mass * cosine * cosine / mass));

    obs[PLACE] += seconds * obs[SPEED];
    obs[SPEED] += seconds * (drive - moment * turning * cosine / mass);
    obs[ANGLE] += seconds * obs[SPIN];
    obs[SPIN] += seconds * turning;
}

int main(void) {
    float obs[POLICY_OBS_SIZE] = {0, 0, 0.04f, 0}, action[POLICY_ACTION_SIZE];
    int steps = 0;

    for (; steps < 500 && fabsf(obs[PLACE]) < 2.4f && fabsf(obs[ANGLE]) < 0.21f; steps++) {
        const int status = policy_act(obs, NULL, NULL, action); /* This policy has no mask and no memory. */
        if (status != POLICY_OK) {
            fprintf(stderr, "The policy refused an observation, with code %d.\n", status);
            return 1;
        }
        push(obs, action[0] == 1);
    }
    printf("The pole stood for %d steps.\n", steps);
    return 0;
}
