# Runs before each command of a lasting shell. Each command has a bash of its own, so that it can
# be stopped alone. A file carries its directory, variables, functions and aliases to the next.

__sandboxd_command=$1 __sandboxd_state=/dev/shm/.sandboxd-shell
shift
unset SANDBOXD_PRELUDE
shopt -s expand_aliases

# What the sandbox set is saved only once changed, so that a new sandbox's values apply.
declare -A __sandboxd_given
for __sandboxd_name in $(compgen -e); do
    __sandboxd_given[$__sandboxd_name]=${!__sandboxd_name}
done

# Only ever runs in a subshell.
__sandboxd_print() {
    builtin unset IFS
    builtin unset -f __sandboxd_print __sandboxd_save
    builtin shopt -p
    builtin umask -p
    builtin shopt -u nocasematch
    builtin printf '__sandboxd_directory=%q __sandboxd_previous=%q\n' "$PWD" "$OLDPWD"
    for __sandboxd_name in "${!__sandboxd_given[@]}"; do
        [[ -v $__sandboxd_name ]] || builtin echo "unset $__sandboxd_name"
    done
    for __sandboxd_name in $(builtin compgen -v); do
        case $__sandboxd_name in
        _ | __sandboxd_* | SANDBOXD_JOB | BASH* | COMP_WORDBREAKS | DIRSTACK | EPOCH* | EUID) ;;
        FUNCNAME | GROUPS | HISTCMD | LINENO | OLDPWD | OPTIND | PIPESTATUS | PPID | PWD) ;;
        RANDOM | SECONDS | SHELLOPTS | SHLVL | SRANDOM | UID) ;;
        *)
            [[ ${__sandboxd_given[$__sandboxd_name]+=}${__sandboxd_given[$__sandboxd_name]} == \
                "=${!__sandboxd_name}" ]] || builtin declare -p "$__sandboxd_name"
            ;;
        esac
    done
    builtin declare -f
    builtin alias -p
}

# A command that changed nothing writes nothing, so it undoes no command that ran beside it.
__sandboxd_save() {
    builtin set +aeuvxC
    __sandboxd_now=$(__sandboxd_print)
    if [[ $__sandboxd_now != "$__sandboxd_saved" ]]; then
        __sandboxd_saved=$__sandboxd_now
        builtin printf '%s\n' "$__sandboxd_now" >"$__sandboxd_state.$$" &&
            builtin command -p mv -f "$__sandboxd_state.$$" "$__sandboxd_state"
    fi
}

if [[ -r $__sandboxd_state ]]; then
    . "$__sandboxd_state" 2>/dev/null
    if ! builtin cd -- "$__sandboxd_directory" 2>/dev/null; then
        # In another directory the command could do harm.
        builtin echo "sandboxd: nothing was run, as the shell's directory $__sandboxd_directory" \
            "is gone. It is now in $PWD" >&2
        __sandboxd_save
        builtin exit 1
    fi
    OLDPWD=$__sandboxd_previous
fi
