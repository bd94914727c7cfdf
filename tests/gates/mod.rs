//! The checks that ask someone else.

mod cluster {
    mod token_approval;
}
