//! The small, static `node-join` that nodes download. Its build differs from that of the other tests.

use std::process::Command;

use crate::support::process::command;
use crate::support::*;

const CURRENT: &str = "node/var/lib/kubelet/pki/kubelet-client-current.pem";

fn program() -> String {
    format!("{}/node-join", std::env::var("STATIC_PROGRAMS").expect("STATIC_PROGRAMS: use tests/run"))
}

fn with_flags(mut command: Command, world: &World, flags: &str) -> Command {
    command.current_dir(world.path("")).words("--authorizer alwaysallow --node-name a --root node").words(flags);
    command
}

#[test]
#[ignore = "needs the small build: use tests/run"]
fn says_and_does_the_same_with_and_without_backtraces() {
    let world = World::standalone();
    let server = world.start();
    write(world.path("ca.crt"), world.ca.pem());
    write(world.path("empty.crt"), "");
    for backtrace in [None, Some("1"), Some("full")] {
        let run = |flags: &str| {
            let mut join = with_flags(command(program()), &world, &format!("--server {} {flags}", server.url));
            join.envs(backtrace.map(|value| ("RUST_BACKTRACE", value))).run()
        };
        let missing = "node-join: --ca-file: cannot read absent.crt: No such file or directory (os error 2)\n";
        assert_eq!(run("--ca-file absent.crt").exits(1), missing);
        assert_has!(run("--ca-file empty.crt").exits(1), "there is no PEM certificate in it");
        assert_has!(run("--ca-file ca.crt --timeout 5").exits(2), "is not a duration");
        assert_has!(run("--ca-file ca.crt --credential token --force").exits(3), "credential-not-allowed");
        run("--ca-file ca.crt").exits(0);
        write(world.path(CURRENT), "");
        assert_has!(run("--ca-file ca.crt").exits(0), "joined as a");
        assert_has!(run("sync --ca-file ca.crt").exits(0), "up to date");
        run("install --ca-file ca.crt").exits(0);
    }
    assert!(std::fs::read(world.path("node/usr/local/bin/node-join")).unwrap() == std::fs::read(program()).unwrap());
}

#[test]
#[ignore = "needs the small build: use tests/run"]
fn is_static_and_under_five_mebibytes() {
    assert!(std::fs::metadata(program()).unwrap().len() <= 5 << 20);
    assert_has!(command("ldd").arg(program()).run().stdout, "statically linked");
}

mod mounts {
    use super::*;

    #[test]
    #[ignore = "needs the small build and a mount namespace: use tests/run"]
    fn loads_none_of_the_hosts_name_service_modules() {
        let world = World::standalone();
        let server = world.start();
        write(world.path("ca.crt"), world.ca.pem());
        // It stands for a module of another glibc.
        write(world.path("module.c"), "__attribute__((constructor)) static void crash(void) { __builtin_trap(); }\n");
        command("cc").current_dir(world.path("")).words("-shared -fPIC -o libnss_other.so.2 module.c").run().ok();
        write(world.path("nsswitch.conf"), "hosts: other files\n");
        write(world.path("hosts"), "127.0.0.1 join.test\n");
        let on_that_host = |program: &str| {
            let script =
                "for f in nsswitch.conf hosts; do mount --bind $f /etc/$f; done; LD_LIBRARY_PATH=$PWD exec \"$@\"";
            let mut unshare = command("unshare");
            unshare.current_dir(world.path("")).args(["--mount", "--map-root-user", "sh", "-ec", script, "-", program]);
            unshare
        };
        assert_eq!(on_that_host("getent").words("ahosts join.test").run().code, None);
        let flags = format!("--server https://join.test:{} --ca-file ca.crt", server.port);
        assert_has!(with_flags(on_that_host(&program()), &world, &flags).run().exits(0), "joined as a");
    }
}
