//! Conga's attributes and macros. Internal: depend on `conga`, which documents them.

mod actor;
mod archive;
mod element;
mod entry;
mod message;
mod remote;

use proc_macro::TokenStream;
use syn::parse_macro_input;

#[proc_macro_attribute]
pub fn message(arguments: TokenStream, item: TokenStream) -> TokenStream {
    let mut options = message::Options::default();
    let parser = syn::meta::parser(|meta| options.parse(meta));
    parse_macro_input!(arguments with parser);
    message::expand(options, parse_macro_input!(item)).unwrap_or_else(syn::Error::into_compile_error).into()
}

#[proc_macro_attribute]
pub fn actor(arguments: TokenStream, item: TokenStream) -> TokenStream {
    let mut options = actor::Options::default();
    let parser = syn::meta::parser(|meta| options.parse(meta));
    parse_macro_input!(arguments with parser);
    actor::expand(options, parse_macro_input!(item)).unwrap_or_else(syn::Error::into_compile_error).into()
}

#[proc_macro_derive(Element)]
pub fn element(item: TokenStream) -> TokenStream {
    element::expand(parse_macro_input!(item)).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// Drops its item, once the derives above it have seen it.
#[proc_macro_attribute]
pub fn erase(_: TokenStream, _: TokenStream) -> TokenStream {
    TokenStream::new()
}

#[proc_macro]
pub fn remote(input: TokenStream) -> TokenStream {
    remote::expand(parse_macro_input!(input)).into()
}

#[proc_macro_attribute]
pub fn main(arguments: TokenStream, item: TokenStream) -> TokenStream {
    parse_macro_input!(arguments as syn::parse::Nothing);
    entry::expand(parse_macro_input!(item)).unwrap_or_else(syn::Error::into_compile_error).into()
}
