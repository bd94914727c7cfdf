# Prints "lib NAME" or "suite NAME" for each test in the Rust files that it is given, so that tests/run knows what a
# filter selects before anything is built. It relies on rustfmt's indentation. A whole run checks that it misses none.
FNR == 1 {
    program = FILENAME ~ /^src\// ? "lib" : "suite"
    file = FILENAME
    sub(/^[a-z]+\//, "", file)
    sub(/(^|\/)(mod|lib|main)\.rs$|\.rs$/, "", file)
    gsub(/\//, "::", file)
    depth = 0
    path[0] = file == "" ? "" : file "::"
    is_test = 0
    end_of_macro = ""
}

{ indent = $0; sub(/[^ ].*/, "", indent) }

depth && $0 == end[depth] { depth-- }
$0 == end_of_macro { end_of_macro = "" }

/^ *(pub(\([a-z]+\))? )?mod [a-z0-9_]+ \{$/ {
    path[depth + 1] = path[depth] $(NF - 1) "::"
    end[++depth] = indent "}"
}

/^ *on_both_ledgers! \{$/ { end_of_macro = indent "}" }
/^ *#\[(tokio::)?test[](]/ { is_test = 1 }

/^ *(async )?fn / {
    name = $0
    sub(/^ *(async )?fn /, "", name)
    sub(/\(.*/, "", name)
    if (end_of_macro != "") {
        print program, path[depth] name "::file"
        print program, path[depth] name "::cluster::objects"
    } else if (is_test) {
        print program, path[depth] name
    }
    is_test = 0
}
