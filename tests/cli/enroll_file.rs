//! The file of `nodes enroll`, as people really have it.

use crate::support::*;

const A: &str = "3f9a2-77c01-b8e4d-0a6f5-92c3e";
const B: &str = "9f2c6d0e4b7a41c3a58e07d1f6b2c9e48d3a5f70b1e6c4d29a8f03e75b6c1d42";

fn enroll(world: &World, file: impl AsRef<[u8]>) -> process::Finished {
    write(world.path("rack.csv"), file);
    world.nodes("enroll rack.csv")
}

fn clean() -> String {
    format!(
        "name,fingerprint,addresses,labels,taints,serial\na,{A},10.0.0.1,disk=ssd rack=r1,,'=1+1\nb,{B},,,gpu=yes:NoSchedule,\n"
    )
}

#[test]
fn every_way_to_save_it_gives_the_same_as_a_clean_file() {
    let world = World::standalone();
    enroll(&world, clean()).ok();
    let listed = world.nodes("list -o csv").ok();
    assert_eq!(listed, clean().replace(B, "9f2c6-d0e4b-7a41c-3a58e-07d1f"));
    let with_colons: Vec<_> = B.as_bytes().chunks(2).map(|pair| String::from_utf8_lossy(pair).to_uppercase()).collect();
    for file in [
        listed,
        format!("\u{feff}{}", clean().replace('\n', "\r\n")),
        clean().replace('\n', "\r"),
        format!("sep=;\nRack 1, delivered in May;;\n;;;\n\n{};;;;;\n", clean().replace(',', ";")),
        clean().replace(',', "\t"),
        clean().replace(',', "\u{a0}, ").replace('\n', ",,\n"),
        clean().replace(B, &with_colons.join(":")).replace("\na,", "\nA,"),
        clean().replace("disk=ssd rack=r1", "\"rack = r1,\ndisk=ssd\""),
        clean()
            .replace("name,fingerprint,addresses,labels,taints,serial", "Name,FINGERPRINT,Address,Label,Taint,Serial"),
        format!("fingerprint,name\n{B},b"),
    ] {
        assert_has!(enroll(&world, &file).exits(0), "0 enrolled, 0 updated");
    }
}

#[test]
fn each_problem_is_named_with_its_row_and_nothing_is_written() {
    let world = World::standalone();
    let rows = [
        (format!("good,{A},10.0.0.1"), ""),
        (String::new(), ""),
        (format!("other,{A}"), "row 5: row 3 has the fingerprint"),
        (format!("good,{B}"), "row 6: row 3 has the name good too"),
        (format!("c,{:064},10.0.0.1", 1), "row 7: row 3 has the address 10.0.0.1 too"),
        ("d,1.23457E+63".to_owned(), "row 8: a spreadsheet has turned the fingerprint into the number"),
        (format!(",{B}"), "row 9: it has no name"),
        (format!("kubernetes,{}", "a".repeat(25)), "row 10: kubernetes is reserved"),
        (format!("e,{B},10.0.0.0/24"), "row 11: addresses: \"10.0.0.0/24\" is not an IP address"),
        (format!("f,{B},,a=b,c=d"), "row 12: \"c=d\" is in a column with no heading"),
        (
            format!("g,{B},,node-role.kubernetes.io/control-plane="),
            "row 13: labels: node-role.kubernetes.io/control-plane marks",
        ),
        (format!("h,{B},,\"a=b"), "row 14: it has a quotation mark that is not closed"),
        (format!("i,{B}"), ""),
    ];
    let whole = |row: &str| format!("{row}{}", ",".repeat(3usize.saturating_sub(row.matches(',').count())));
    let lines: String =
        rows.iter().map(|(row, _)| if row.is_empty() { "\r\n".to_owned() } else { whole(row) + "\r\n" }).collect();
    let said = enroll(&world, format!("\r\nname,fingerprint,addresses,labels\r\n{lines}")).exits(1);
    rows.iter().for_each(|(_, problem)| assert_has!(said, *problem));
    assert_eq!(world.nodes("list -o name").ok(), "");

    let utf16: Vec<u8> = format!("\u{feff}{}", clean()).encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_has!(enroll(&world, utf16).exits(1), "save it as CSV in UTF-8");
    assert_has!(enroll(&world, "host,hash\na,b").exits(1), "has the columns `name` and `fingerprint`");
    assert_has!(enroll(&world, "name,fingerprint,Name\n").exits(1), "two columns named");
    for (file, problem) in [
        (format!("name,fingerprint,site\na,{A},\"\nb,{B},\"\n"), "row 2: it has a quotation mark"),
        (format!("name,fingerprint,serial,labels\na,{A},rack=a"), "row 2: it ends before the column `labels`"),
        (format!("name,fingerprint,Lables\na,{A},rack=a"), "meant to be `labels`"),
        (format!("name,fingerprint,MAC address,IP Address\na,{A},,"), "\"ip address\" meant to be `addresses`"),
    ] {
        assert_has!(enroll(&world, file).exits(1), problem);
    }
    assert_has!(world.nodes("enroll /dev/zero").exits(1), "16 MiB at most");
    assert_has!(world.nodes("import /dev/zero").exits(1), "256 MiB at most");
}

#[test]
fn a_changed_file_applies_the_difference_and_removes_nothing_else() {
    let world = World::standalone();
    enroll(&world, clean()).ok();
    write(world.path("swap.csv"), format!("name,fingerprint,taints\nb,{A},\na,{B},\n"));
    assert_has!(world.nodes("enroll swap.csv --dry-run").ok(), "would update   renamed from b; no taints");
    assert_has!(enroll(&world, clean()).exits(0), "2 unchanged");
    world.nodes("enroll swap.csv --yes").ok();
    let listed = world.nodes("list -o csv").ok();
    assert_has!(listed, format!("a,9f2c6-d0e4b-7a41c-3a58e-07d1f,,,,\nb,{A},10.0.0.1,disk=ssd rack=r1,,'=1+1\n"));
    let taken = enroll(&world, format!("name,fingerprint,addresses\nc,{},10.0.0.1", "c".repeat(25)));
    assert_has!(taken.exits(1), "10.0.0.1 is pinned to b");
}

#[test]
fn a_file_that_would_strip_many_machines_or_take_an_approved_name_needs_confirming() {
    let world = World::standalone();
    let file = rack::launch(4).1;
    enroll(&world, &file).ok();
    let before = world.nodes("list -o csv").ok();
    assert_has!(enroll(&world, file.replace("rack=r0", "")).exits(1), "this picks 4 of 4 nodes");
    let first: Vec<&str> = file.lines().nth(1).unwrap().split(',').collect();
    assert_has!(enroll(&world, format!("name,fingerprint\n{},{A}", first[0])).exits(1), "confirm with --yes");
    // A rejection that is taken back loses nothing either.
    world.nodes(&format!("reject {}", first[1])).ok();
    world.nodes(&format!("approve {} --name {}", first[1], first[0])).ok();
    assert_eq!(world.nodes("list -o csv").ok(), before);
}
