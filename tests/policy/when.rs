//! CEL in `when`, and shadow rules.

use crate::support::aws::ACCOUNT;
use crate::support::gce::{Google, ZONE};
use crate::support::*;

#[test]
fn admits_only_where_the_expression_holds() {
    let mut world = World::standalone();
    let when = "machine.instanceType.startsWith('m7') && machine.ageSeconds + 1 < 600 && request.sourceAddress in machine.addresses \
                && machine.privateDnsName.matches('^ip-') && !has(machine.tags.retired)";
    world.rule(0, json!({"when": when}));
    let server = world.start();
    server.join_as(&world.launch(|_| {})).send().ok();
    let retired = world.launch(|it| drop(it.tags.insert("retired".into(), String::new())));
    assert_has!(server.refuses(server.join_as(&retired), "403 no-rule-matched")["cause"], "`when` is false");
}

#[test]
fn a_mistake_is_found_at_load_even_behind_a_short_circuit() {
    let world = World::standalone();
    for (when, cause) in [
        ("false && machine.instancetype == 'a'", "no fact machine.instancetype; did you mean \"instanceType\""),
        ("machine['vcp'] == 'a'", "no fact machine.vcp"),
        ("machine.addresses.exists(a, a == request.source)", "no fact request.source"),
        ("true || machin.vpc == 'a'", "machin"),
        ("true || machine.vpc.startWith('a')", "startWith"),
        ("true || machine.ageSeconds > 'a'", "overload"),
        ("machine.tags['role']", "must be true or false"),
        ("machine.vpc ==", "Syntax error"),
        ("machine.account != 111122223333", "compares a string with a number"),
        ("machine.tags.retired != true", "compares a string with a bool"),
        ("machine.addresses != '10.0.0.5'", "compares a list with a string"),
        ("machine.account in [111122223333]", "never equal"),
        ("machine.addresses.exists(a, a.startsWith('10.') && a.endWith('.5'))", "endWith"),
        ("(machine.zone == 'a' ? machin.zone : 'b') == 'b'", "machin"),
        ("machine.?instanceTyp.orValue('') == ''", "no fact machine.instanceTyp"),
        ("machine.vpc.matches('(')", "matches"),
        (&format!("{}1 > 0", "1+".repeat(60)), "nests more than"),
    ] {
        assert_has!(world.start_error(json!({"rules": with(&world.config["rules"][0], json!({"when": when}))})), cause);
    }
    world.start_error(json!({"rules": with(&world.config["rules"][0], json!({"when": "(".repeat(2000)}))}));
}

#[test]
fn an_error_at_run_time_admits_no_one_not_even_by_a_later_rule() {
    let mut world = World::standalone();
    let wide = json!({"name": "wide", "authorizer": "aws", "match": {"account": ACCOUNT}});
    let server = world
        .configure(json!({"rules": [with(&wide, json!({"name": "gpu", "when": "machine.tags.gpu == 'yes'"})), wide]}))
        .start();
    assert_has!(
        server.refuses(server.join_as(&server.world.launch(|_| {})), "503 policy-error")["cause"],
        "rule gpu: when: No such key: gpu"
    );
}

#[test]
fn a_fact_that_only_when_reads_is_looked_up() {
    let mut world = World::standalone();
    let google = Google::serve(&mut world);
    let server = world.rule(0, json!({"when": "!('banned' in machine.instanceGroup)"})).start();
    let vm = google.create(json!({}));
    google.add_to_group(&vm, &format!("{ZONE}/instanceGroups/banned"), true);
    server.refuses(vm.join(&server), "403 no-rule-matched");
}

#[test]
fn a_shadow_rule_is_audited_and_decides_nothing() {
    let mut world = World::standalone();
    let rule = |name: &str, conditions: Value, more: Value| {
        with(&json!({"name": name, "authorizer": "aws", "match": conditions}), more)
    };
    world.configure(json!({"rules": [
        rule("stricter", json!({"account": ACCOUNT, "vpc": "vpc-0abc"}), json!({"shadow": true, "sourceAddress": "192.0.2.0/24"})),
        rule("real", json!({"account": ACCOUNT, "subnet": "subnet-0abc"}), json!({})),
        rule("wider", json!({"account": "999999999999"}), json!({"shadow": true})),
    ]}));
    let server = world.start();
    let line = server.audit_of(&server.join_as(&world.launch(|_| {})).send());
    assert_eq!(
        [&line["outcome"], &line["rule"], &line["shadow"]],
        ["allow", "real", "wrong-source-address: rule stricter"]
    );
    assert_eq!(world.ec2.state().calls.len(), 1);
    let line =
        server.refuses(server.join_as(&world.launch(|it| it.account = "999999999999".into())), "403 no-rule-matched");
    assert_eq!(line["shadow"], "allow wider");
}

#[test]
fn a_late_fact_is_a_retry_on_a_young_instance_and_a_wrong_one_is_a_denial() {
    let mut world = World::standalone();
    let when = "machine.instanceProfile.endsWith('/nodes.prod') && 'pool' in machine.tags && machine.tags.pool.lowerAscii().split('-')[0] == 'a'
                && machine.addresses.all(a, a.substring(0, 4) == '127.') && machine.tags[?machine.zone].orValue('') == ''";
    let server = world.rule(0, json!({"when": when})).start();
    let launch = |pool: Option<&str>, change: fn(&mut aws::Instance)| {
        server.join_as(&server.world.launch(|it| {
            it.tags.extend(pool.map(|pool| ("pool".into(), pool.into())));
            change(it);
        }))
    };
    launch(Some("A-1"), |_| {}).send().ok();
    server.refuses(launch(None, |_| {}), "503 machine-not-ready");
    server.refuses(launch(Some("a"), |it| it.profile.clear()), "503 machine-not-ready");
    server.refuses(launch(Some("b"), |_| {}), "403 no-rule-matched");
    server.refuses(launch(None, |it| it.launched_at = minutes_ago(20)), "403 no-rule-matched");
}

#[test]
fn a_name_that_it_read_at_the_join_is_still_there_for_later_reviews() {
    let mut world = World::standalone();
    world.rule(1, json!({"when": "machine.requested.startsWith('w-')"})).start().join(&world::named("w-1")).send().ok();
    world.admin("config diff admin.yaml").ok();
    world.rule(1, json!({"when": "machine.requested != 'w-1'"})).admin("config diff admin.yaml").exits(1);
}
