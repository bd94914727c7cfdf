//! Moves one program's wall clock, by a library that is preloaded into it.

use std::path::PathBuf;
use std::process::Command;

use super::process::command;
use super::{Run, Server, World, unique, write};

const SOURCE: &str = r#"
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    char offset[32] = {0};
    if (clock == CLOCK_REALTIME && readlink(getenv("CLOCK_OFFSET"), offset, sizeof offset - 1) > 0)
        time->tv_sec += atol(offset);
    return result;
}
"#;

/// A symbolic link whose target is the offset in seconds, so that it changes in one step.
pub struct Clock(PathBuf);

impl Clock {
    /// A server that is listening, with a clock that is this many seconds ahead.
    pub fn start_server(world: &World, seconds: i64) -> (Server<'_>, Self) {
        let mut server = world.server_command(&world.config_file(&world.config.to_string()));
        let clock = Self::preload(world, &mut server, seconds);
        (world.listening(super::process::Daemon::start(&mut server, &world.path(""))), clock)
    }

    /// Gives a program a clock that is this many seconds ahead.
    pub fn preload(world: &World, program: &mut Command, seconds: i64) -> Self {
        let clock = Self(world.path(&unique("offset")));
        let library = clock.0.with_extension("so");
        write(world.path("clock.c"), SOURCE);
        command("cc").words("-shared -fPIC -o").arg(&library).arg(world.path("clock.c")).run().ok();
        clock.set(seconds);
        program.env("LD_PRELOAD", library).env("CLOCK_OFFSET", &clock.0);
        clock
    }

    pub fn set(&self, seconds: i64) {
        let next = self.0.with_extension("next");
        std::os::unix::fs::symlink(seconds.to_string(), &next).unwrap();
        std::fs::rename(next, &self.0).unwrap();
    }
}
