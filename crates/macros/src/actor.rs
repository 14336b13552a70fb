//! `#[conga::actor]`.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::meta::ParseNestedMeta;
use syn::spanned::Spanned;
use syn::{
    Error, FnArg, GenericArgument, Generics, ImplItem, ImplItemFn, ItemImpl, PathArguments, PathSegment, Result,
    ReturnType, Signature, Type, TypeParamBound, parse_quote,
};

use crate::remote::{self, Declaration};

#[derive(Default)]
pub struct Options {
    has_own_thread: bool,
}

impl Options {
    pub fn parse(&mut self, meta: ParseNestedMeta<'_>) -> Result<()> {
        self.has_own_thread = meta.path.is_ident("own_thread");
        if self.has_own_thread { Ok(()) } else { Err(meta.error("expected `own_thread`")) }
    }
}

pub fn expand(Options { has_own_thread }: Options, mut item: ItemImpl) -> Result<TokenStream> {
    let (None, Type::Path(actor)) = (&item.trait_, *item.self_ty.clone()) else {
        return Err(Error::new_spanned(&item.self_ty, "expected `impl Actor { … }`, of a type and of no trait"));
    };
    let (generics, mut hooks, mut handlers) = (item.generics.clone(), Vec::new(), Vec::new());
    let (parameters, _, bounds) = generics.split_for_impl();
    let mut declaration = Declaration {
        has_own_thread,
        borrows_across_awaits: false,
        generics: generics.clone(),
        actor: actor.clone(),
        messages: Default::default(),
    };
    for member in std::mem::take(&mut item.items) {
        match member {
            ImplItem::Fn(hook) if ["started", "stopping", "stopped"].iter().any(|name| hook.sig.ident == name) => {
                hooks.push(ImplItemFn { vis: syn::Visibility::Inherited, ..hook });
            }
            ImplItem::Fn(mut method) if method.sig.receiver().is_some() => {
                let (handler, body) = handler(&mut method.sig, &mut declaration)?;
                handlers.push(quote!(impl #parameters ::conga::actix::Handler<#handler> for #actor #bounds { #body }));
                item.items.push(method.into());
            }
            other => item.items.push(other),
        }
    }
    let remote = remote::expand(declaration);
    Ok(quote! {
        #item

        impl #parameters ::conga::actix::Actor for #actor #bounds {
            type Context = ::conga::actix::Context<Self>;
            #(#hooks)*
        }

        #(#handlers)*
        #remote
    })
}

/// The last name in a type's path, behind any reference.
fn last_segment(ty: &Type) -> Option<&PathSegment> {
    match ty {
        Type::Path(path) => path.path.segments.last(),
        Type::Reference(reference) => last_segment(&reference.elem),
        Type::Group(group) => last_segment(&group.elem),
        _ => None,
    }
}

fn is_named(ty: &Type, name: &str) -> bool {
    last_segment(ty).is_some_and(|last_segment| last_segment.ident == name)
}

/// The `M` of `Incoming<M>`.
fn read_in_place(ty: &Type) -> Option<&Type> {
    let PathArguments::AngleBracketed(inside) =
        &last_segment(ty).filter(|last_segment| last_segment.ident == "Incoming")?.arguments
    else {
        return None;
    };
    match inside.args.first()? {
        GenericArgument::Type(message) => Some(message),
        _ => None,
    }
}

/// Whether the method returns `impl` of this trait. If so, it adds a `use<…>` bound, since the value outlives the
/// handler's borrow of the actor.
fn returns_impl(output: &mut ReturnType, name: &str, generics: &Generics) -> bool {
    let ReturnType::Type(_, ty) = output else { return false };
    let Type::ImplTrait(opaque) = &mut **ty else { return false };
    let has_trait = opaque.bounds.iter().any(|bound| match bound {
        TypeParamBound::Trait(of) => of.path.segments.last().is_some_and(|last| last.ident == name),
        _ => false,
    });
    if has_trait && !opaque.bounds.iter().any(|bound| matches!(bound, TypeParamBound::PreciseCapture(_))) {
        let names =
            generics.type_params().map(|each| &each.ident).chain(generics.const_params().map(|each| &each.ident));
        *opaque = parse_quote!(#opaque + use<#(#names),*>);
    }
    has_trait
}

/// Gives the message that the `Handler` is for, and its items.
fn handler(method: &mut Signature, declaration: &mut Declaration) -> Result<(TokenStream, TokenStream)> {
    let [is_future, is_stream] =
        ["Future", "Stream"].map(|name| returns_impl(&mut method.output, name, &declaration.generics));
    let (name, is_async) = (&method.ident, method.asyncness.is_some());
    let types = method.inputs.iter().filter_map(|input| match input {
        FnArg::Typed(typed) => Some(&*typed.ty),
        FnArg::Receiver(_) => None,
    });
    let types: Vec<_> = types.collect();
    let Some((&first, others)) = types.split_first().filter(|(first, _)| !matches!(first, Type::Reference(_))) else {
        let problem = "a handler takes `self` and then a message, by value; put other methods in another `impl`";
        return Err(Error::new_spanned(&*method, problem));
    };
    let (mut arguments, mut before) = (vec![quote!(message)], TokenStream::new());
    for other in others {
        arguments.push(if is_named(other, "Cancellation") {
            before.extend(quote!(let cancellation = message.cancellation();));
            quote!(cancellation)
        } else if is_named(other, "Context") && !is_async {
            quote!(context)
        } else {
            let problem =
                "after its message, a handler may take a `Cancellation`, and if it is not async, `&mut Context<Self>`";
            return Err(Error::new_spanned(other, problem));
        });
    }
    let (handled, reply) = if is_named(first, "Interruption") {
        (quote!(#first), quote!(()))
    } else {
        let message = read_in_place(first).unwrap_or_else(|| {
            before.extend(quote! {
                let message = match message.decode() {
                    ::std::result::Result::Ok(message) => message,
                    ::std::result::Result::Err(error) => return ::conga::__private::Handled::Unread(error.into()),
                };
            });
            first
        });
        declaration.messages.push(message.clone());
        (quote!(::conga::Incoming<#message>), quote!(<#message as ::conga::Message>::Reply))
    };
    declaration.borrows_across_awaits |= is_async;

    // This span makes the compiler report a reply of the wrong type at the method's return type.
    let span = if matches!(method.output, ReturnType::Default) { name.span() } else { method.output.span() };
    let mut call = quote!(Self::#name(actor, #(#arguments),*));
    if is_async {
        call = quote!(#call.await);
    }
    if is_stream {
        call = quote_spanned!(span=> ::conga::Streamed::new(#call));
    }
    let response = if is_async {
        let call = if is_future { quote!(#call.await) } else { call };
        let typed = quote_spanned!(span=> ::std::convert::identity::<#reply>(#call));
        quote!(::conga::__private::Handled::borrowing(move |actor: &mut Self| ::std::boxed::Box::pin(async move { #typed })))
    } else if is_future {
        let pinned = quote_spanned!(span=> ::std::boxed::Box::pin(#call));
        quote!({ let actor = self; ::conga::__private::Handled::Later(#pinned) })
    } else {
        let ready = quote_spanned!(span=> ::conga::__private::Handled::Ready(#call));
        quote!({ let actor = self; #ready })
    };
    let items = quote! {
        type Result = ::conga::__private::Handled<Self, #reply>;

        #[inline]
        #[allow(unused_variables, clippy::unit_arg)]
        fn handle(&mut self, message: #handled, context: &mut ::conga::actix::Context<Self>) -> Self::Result {
            #before
            #response
        }
    };
    Ok((handled, items))
}
